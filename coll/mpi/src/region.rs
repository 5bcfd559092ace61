//! The part of a program's memory that a call reads or writes.

use std::io;

use prun_coll::{Blocks, raw};

use crate::call::Array;
use crate::datatypes::{Datatypes, Type};

#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub(crate) buffer: *mut u8,
    pub(crate) datatype: Type,
    /// Of all its blocks together.
    pub(crate) count: usize,
    pub(crate) bytes: usize,
    /// Each rank's count, where they may differ, and where each block starts unless they adjoin.
    pub(crate) counts: Option<Array>,
    pub(crate) starts: Option<Array>,
}

/// A region as `prun-coll` can take it: the program's own memory, or a packed copy.
pub(crate) struct View {
    pub(crate) start: *mut u8,
    pub(crate) bytes: usize,
    pub(crate) is_copy: bool,
}

impl View {
    pub(crate) const EMPTY: Self = Self {
        start: std::ptr::null_mut(),
        bytes: 0,
        is_copy: false,
    };

    /// Stands for the first `bytes` of the vector's room, which it reserves and does not fill.
    pub(crate) fn room(room: &mut Vec<u8>, bytes: usize) -> io::Result<Self> {
        room.try_reserve_exact(bytes)
            .map_err(|_| io::Error::other(format!("no memory to pack {bytes} bytes")))?;
        Ok(Self {
            start: room.as_mut_ptr(),
            bytes,
            is_copy: true,
        })
    }

    #[inline(always)]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (one, two) = (self.start.addr(), other.start.addr());
        one < two.wrapping_add(other.bytes) && two < one.wrapping_add(self.bytes)
    }
}

impl Region {
    /// The blocks that have elements, as their start and count.
    fn runs(&self) -> impl Iterator<Item = (isize, usize)> {
        let placed = self.counts.zip(self.starts);
        let whole = placed.is_none().then_some((0, self.count));
        let each = placed.into_iter().flat_map(|(counts, starts)| {
            let pairs = starts.iter().zip(counts.iter());
            pairs.map(|(start, count)| (start as isize, count as usize))
        });
        each.chain(whole).filter(|run| run.1 > 0)
    }

    /// The first element of any block, and one past the last. Blocks may start before the buffer.
    fn bounds(&self) -> (isize, isize) {
        let Some((counts, starts)) = self.counts.zip(self.starts).filter(|_| self.count > 0) else {
            return (0, self.count as isize);
        };
        let (mut first, mut end) = (isize::MAX, isize::MIN);
        for (start, count) in starts.iter().zip(counts.iter()).filter(|run| run.1 > 0) {
            (first, end) = (first.min(start as isize), end.max((start + count) as isize));
        }
        (first, end)
    }

    /// The program's own memory, if that needs no packing.
    #[inline(always)]
    pub(crate) fn view(&self, types: &Datatypes) -> Option<View> {
        let (mut start, mut bytes) = (self.buffer, self.bytes);
        if !types.is_plain(self.datatype, bytes) {
            return None;
        }
        if self.starts.is_some() {
            let ((first, end), size) = (self.bounds(), self.datatype.size);
            start = start.wrapping_offset(first * size as isize);
            bytes = (end - first) as usize * size;
        }
        Some(View {
            start,
            bytes,
            is_copy: false,
        })
    }

    /// Each rank's block within a view of this region, counted in units of `unit` bytes.
    pub(crate) fn blocks(&self, view: &View, unit: usize) -> Blocks {
        let Some(counts) = self.counts else {
            return Blocks::default();
        };
        let scale = self.datatype.size / unit;
        let counts = counts.iter().map(|count| count as usize * scale);
        match self.starts.filter(|_| !view.is_copy) {
            Some(starts) => {
                let first = self.bounds().0 as i64;
                let offset = |start: i64| (start.wrapping_sub(first) as usize).wrapping_mul(scale);
                Blocks::at(starts.iter().map(offset).zip(counts))
            }
            None => Blocks::new(&counts.collect::<Vec<_>>()),
        }
    }

    /// Packs the blocks back to back, or unpacks them.
    ///
    /// # Safety
    /// The program's memory is valid, and `packed` has room for `self.bytes`.
    pub(crate) unsafe fn convert(
        &self,
        types: &Datatypes,
        mut packed: *mut u8,
        packs: bool,
    ) -> io::Result<()> {
        let extent = types.extent(self.datatype);
        for (start, count) in self.runs() {
            let data = self.buffer.wrapping_offset(start * extent);
            let bytes = count * self.datatype.size;
            // SAFETY: the caller's promise covers each block.
            unsafe {
                match (self.datatype.predefined, packs) {
                    (true, true) => raw::copy(packed, data, bytes).map_err(io::Error::other)?,
                    (true, false) => raw::copy(data, packed, bytes).map_err(io::Error::other)?,
                    (false, _) => types.convert(self.datatype, count, data, packed, packs)?,
                }
            }
            packed = packed.wrapping_add(bytes);
        }
        Ok(())
    }
}
