//! The pings of one connection that wait until the cluster has accepted what came before them.

use std::collections::VecDeque;

use crate::gossip::Producer;

/// Further pings join the last, and are answered with it.
const MAX_MARKS: usize = 64;

#[derive(Default)]
pub(super) struct Pongs {
    /// The publisher as it was at a ping, and how many pings that stands for.
    marks: VecDeque<(Producer, u64)>,
}

impl Pongs {
    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    pub fn push(&mut self, producer: Producer) {
        let joined = if self.marks.len() == MAX_MARKS { self.marks.pop_back() } else { None };
        self.marks.push_back((producer, joined.map_or(1, |(_, count)| count + 1)));
    }

    /// Takes the first ping, if it can be answered now.
    pub fn pop(&mut self, is_accepted: impl FnOnce(&Producer) -> bool) -> bool {
        let Some((producer, count)) = self.marks.front_mut() else { return false };
        if !is_accepted(producer) {
            return false;
        }
        *count -= 1;
        self.marks.pop_front_if(|(_, count)| *count == 0);
        true
    }
}
