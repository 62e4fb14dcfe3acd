//! A sorted set of numbers that are spread evenly. It takes under half the memory of a B-tree.

/// The mean length of a bucket at which all are split.
const MAX_BUCKET: usize = 512;

pub struct Order {
    /// By the top `bits` bits. Each is sorted.
    buckets: Vec<Vec<u64>>,
    bits: u32,
    len: usize,
}

impl Default for Order {
    fn default() -> Self {
        Self { buckets: vec![Vec::new()], bits: 0, len: 0 }
    }
}

impl Order {
    fn index(&self, number: u64) -> usize {
        number.unbounded_shr(u64::BITS - self.bits) as usize
    }

    /// Adds a number that is not there.
    pub fn insert(&mut self, number: u64) {
        let index = self.index(number);
        let bucket = &mut self.buckets[index];
        if bucket.len() == bucket.capacity() {
            bucket.reserve_exact(8 + bucket.len() / 8);
        }
        bucket.insert(bucket.partition_point(|each| *each < number), number);
        self.len += 1;
        if self.len > MAX_BUCKET * self.buckets.len() {
            self.split();
        }
    }

    #[cold]
    fn split(&mut self) {
        self.bits += 1;
        let bit = 1 << (u64::BITS - self.bits);
        let halves = |bucket: Vec<u64>| {
            let (low, high) = bucket.split_at(bucket.partition_point(|each| each & bit == 0));
            [low.to_vec(), high.to_vec()]
        };
        self.buckets = std::mem::take(&mut self.buckets).into_iter().flat_map(halves).collect();
    }

    pub fn remove(&mut self, number: u64) {
        let index = self.index(number);
        if let Ok(place) = self.buckets[index].binary_search(&number) {
            self.buckets[index].remove(place);
            self.len -= 1;
        }
    }

    /// The numbers from `first` through `last`, in order.
    pub fn range(&self, first: u64, last: u64) -> impl Iterator<Item = u64> {
        let buckets = self.buckets[self.index(first)..=self.index(last.max(first))].iter();
        let numbers = buckets.flat_map(move |it| &it[it.partition_point(|each| *each < first)..]);
        numbers.copied().take_while(move |number| *number <= last)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_holds_what_a_b_tree_would() {
        let number = |index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (mut order, mut model) = (Order::default(), BTreeSet::new());
        for index in 0..10_000 {
            order.insert(number(index));
            model.insert(number(index));
            if index % 3 == 2 {
                order.remove(number(index / 2));
                model.remove(&number(index / 2));
            }
        }
        assert!(order.bits > 2 && order.range(0, u64::MAX).eq(model.iter().copied()));
        for (a, b) in (0..100).map(|index| (number(index), number(9999 - index))) {
            let (first, last) = (a.min(b), a.max(b));
            assert!(order.range(first, last).eq(model.range(first..=last).copied()));
            assert_eq!(order.range(last, first).next(), None);
        }
    }
}
