//! The places in any number of streams, in room that follows only how many a guess gets wrong.
//!
//! Each stream adds its number to three cells. Whoever can guess most numbers subtracts them all, and
//! what is left in a cell with one wrong guess names that stream and its error. It is an invertible
//! Bloom table whose keys are known beforehand.

use crate::gossip::broadcast::route::mix;

pub(super) const WAYS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sketch {
    /// The sum of the numbers, and the same with each stream's weight. There are `WAYS` equal parts.
    pub cells: Vec<[u32; 2]>,
}

fn weight(stream: u64) -> u32 {
    mix(!stream) as u32 | 1
}

impl Sketch {
    /// One that tolerates about this many wrong guesses.
    pub fn of(errors: usize, numbers: impl Iterator<Item = (u64, u64)>) -> Self {
        let mut sketch = Self { cells: vec![[0; 2]; WAYS * (errors * 9).div_ceil(20)] };
        numbers.for_each(|(stream, number)| sketch.add(stream, number as u32));
        sketch
    }

    fn places(&self, stream: u64) -> [usize; WAYS] {
        let part = self.cells.len() / WAYS;
        std::array::from_fn(|way| {
            way * part + (mix(stream.wrapping_add(way as u64)) % part as u64) as usize
        })
    }

    fn add(&mut self, stream: u64, amount: u32) {
        for place in self.places(stream) {
            let [sum, weighted] = self.cells[place];
            self.cells[place] = [
                sum.wrapping_add(amount),
                weighted.wrapping_add(amount.wrapping_mul(weight(stream))),
            ];
        }
    }

    /// The true numbers, modulo 2³², in the order of the guesses. `None` if too many are wrong, or if
    /// it holds a stream that is not among them.
    pub fn correct(&self, guesses: &[(u64, u64)]) -> Option<Vec<u32>> {
        let (mut rest, mut members) = (self.clone(), vec![Vec::new(); self.cells.len()]);
        let mut numbers = Vec::from_iter(guesses.iter().map(|(_, number)| *number as u32));
        for (index, (stream, number)) in guesses.iter().enumerate() {
            rest.add(*stream, (*number as u32).wrapping_neg());
            self.places(*stream)
                .into_iter()
                .for_each(|place| members[place].push((index, weight(*stream))));
        }
        let mut is_corrected = vec![false; guesses.len()];
        let mut suspects = Vec::from_iter(0..self.cells.len());
        while let Some(place) = suspects.pop() {
            let [error, weighted] = rest.cells[place];
            let is_alone = |(index, weight): &&(usize, u32)| {
                error.wrapping_mul(*weight) == weighted && !is_corrected[*index]
            };
            if let Some(&(index, _)) =
                members[place].iter().take_while(|_| error != 0).find(is_alone)
            {
                (numbers[index], is_corrected[index]) = (numbers[index].wrapping_add(error), true);
                rest.add(guesses[index].0, error.wrapping_neg());
                suspects.extend(self.places(guesses[index].0));
            }
        }
        rest.cells.iter().all(|cell| *cell == [0; 2]).then_some(numbers)
    }
}
