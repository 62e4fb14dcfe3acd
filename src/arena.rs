//! Numbered slots in pages, so that a million of them grow and go without one large copy.

use std::ops::{Index, IndexMut};

use slab::Slab;

const PAGE: usize = 4096;

pub(crate) struct Arena<T> {
    pages: Vec<Slab<T>>,
    /// No page before this one has room. Filling the first pages lets the last ones empty.
    first_open: usize,
    len: usize,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), first_open: 0, len: 0 }
    }
}

impl<T> Arena<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// A number above all that are in use.
    pub fn end(&self) -> usize {
        self.pages.len() * PAGE
    }

    /// The number that the next value will get.
    pub fn vacant_id(&mut self) -> u32 {
        while self.pages.get(self.first_open).is_some_and(|page| page.len() == PAGE) {
            self.first_open += 1;
        }
        if self.first_open == self.pages.len() {
            self.pages.push(Slab::new());
        }
        (self.first_open * PAGE + self.pages[self.first_open].vacant_key()) as u32
    }

    pub fn insert(&mut self, value: T) -> u32 {
        let id = self.vacant_id();
        self.pages[self.first_open].insert(value);
        self.len += 1;
        id
    }

    pub fn remove(&mut self, id: u32) -> T {
        let number = id as usize / PAGE;
        let value = self.pages[number].remove(id as usize % PAGE);
        if number > 0 && self.pages[number].is_empty() {
            self.pages[number] = Slab::new();
        }
        (self.first_open, self.len) = (self.first_open.min(number), self.len - 1);
        value
    }

    pub fn get(&self, id: u32) -> Option<&T> {
        self.pages.get(id as usize / PAGE)?.get(id as usize % PAGE)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.pages.iter().enumerate().flat_map(|(number, page)| {
            page.iter().map(move |(slot, value)| ((number * PAGE + slot) as u32, value))
        })
    }
}

impl<T> Index<u32> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        &self.pages[id as usize / PAGE][id as usize % PAGE]
    }
}

impl<T> IndexMut<u32> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut T {
        &mut self.pages[id as usize / PAGE][id as usize % PAGE]
    }
}
