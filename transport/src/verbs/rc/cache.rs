//! The registration cache: what was made for a buffer, kept for as long as its pages stay the same.
//!
//! A host may lack userfaultfd, so the tests are end-to-end ones, on the guest's kernel.

use std::io;
use std::ops::Range;

use crate::sys::unmaps::{SLOTS, UnmapMonitor};

struct Entry<T> {
    bytes: Range<usize>,
    value: T,
    /// The count of lookups at its latest use.
    used: u64,
}

pub(super) struct Cache<T> {
    /// An entry's place is its slot in the monitor.
    entries: Box<[Option<Entry<T>>]>,
    monitor: UnmapMonitor,
    most_bytes: usize,
    lookups: u64,
    /// How many more entries may be made. Making one can cost more than a registration, so a program
    /// that never uses a buffer twice soon stops paying for that. Hits and ticks earn more.
    allowance: usize,
}

impl<T: Clone> Cache<T> {
    pub(super) fn new(most_bytes: usize) -> io::Result<Self> {
        Ok(Cache {
            entries: (0..SLOTS).map(|_| None).collect(),
            monitor: UnmapMonitor::start()?,
            most_bytes,
            lookups: 0,
            allowance: SLOTS,
        })
    }

    /// A value that `suits`, and was made for these very pages.
    pub(super) fn get(&mut self, bytes: &Range<usize>, suits: impl Fn(&T) -> bool) -> Option<T> {
        if !self.monitor.is_current() {
            return None;
        }
        self.drop_changed();
        let covers =
            |entry: &Entry<T>| entry.bytes.start <= bytes.start && bytes.end <= entry.bytes.end;
        let mut entries = self.entries.iter_mut().flatten();
        let entry = entries.find(|entry| covers(entry) && suits(&entry.value))?;
        self.lookups += 1;
        entry.used = self.lookups;
        self.allowance = SLOTS.min(self.allowance + 1);
        Some(entry.value.clone())
    }

    /// Keeps a value for bytes that are in use, if they can be watched. The oldest entries make way.
    pub(super) fn insert(&mut self, bytes: Range<usize>, value: &T) {
        if self.allowance == 0 || bytes.len() > self.most_bytes {
            return;
        }
        self.allowance -= 1;
        let slot = loop {
            let held: usize = self
                .entries
                .iter()
                .flatten()
                .map(|entry| entry.bytes.len())
                .sum();
            match self.entries.iter().position(Option::is_none) {
                Some(slot) if held + bytes.len() <= self.most_bytes => break slot,
                _ => self.drop_oldest(),
            };
        };
        if self.monitor.watch(slot, bytes.clone()) {
            self.lookups += 1;
            let (value, used) = (value.clone(), self.lookups);
            self.entries[slot] = Some(Entry { bytes, value, used });
        }
    }

    /// Returns false if the cache is empty.
    pub(super) fn drop_oldest(&mut self) -> bool {
        let taken = self.entries.iter_mut().filter(|entry| entry.is_some());
        let oldest = taken.min_by_key(|entry| entry.as_ref().map(|entry| entry.used));
        oldest.and_then(Option::take).is_some()
    }

    fn drop_changed(&mut self) {
        for (slot, entry) in self.entries.iter_mut().enumerate() {
            entry.take_if(|_| self.monitor.has_changed(slot));
        }
    }

    /// Lets go of pages that the program has freed.
    pub(super) fn tick(&mut self) {
        self.drop_changed();
        self.allowance = SLOTS.min(self.allowance + 1);
    }
}
