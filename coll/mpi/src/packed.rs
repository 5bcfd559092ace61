//! Running a call on packed copies of its buffers, in a form that the collectives accept.
//!
//! MPI forbids blocks that overlap where they are written, and a rank's block to itself that differs
//! from its place, but the hosts bear both. Only the rank that has such arguments can see them, so
//! it cannot hand the call to the host: the others are already in ours. It takes part with copies,
//! whose blocks adjoin, and in which its own block has the size of its place.

use std::io;
use std::ops::Range;

use prun_coll::raw::Buffers;
use prun_coll::{Blocks, Collective, Kind};

use crate::datatypes::Datatypes;
use crate::region::{Region, View};
use crate::work::{Runner, Work};

/// A rank's block to itself is longer than its place, which MPI reports as `MPI_ERR_TRUNCATE`.
#[derive(Debug, thiserror::Error)]
#[error("this rank sends itself {sent} bytes, and has room for {room}")]
pub(crate) struct Truncated {
    sent: usize,
    room: usize,
}

/// A region's blocks, back to back.
///
/// # Safety
/// The program's memory is valid.
pub(crate) unsafe fn pack(region: Option<Region>, types: &Datatypes) -> io::Result<Vec<u8>> {
    let (mut bytes, len) = (Vec::new(), region.map_or(0, |region| region.bytes));
    View::room(&mut bytes, len)?;
    bytes.resize(len, 0);
    // SAFETY: the caller's promise, and the vector is as large as the region.
    region.map_or(Ok(()), |it| unsafe {
        it.convert(types, bytes.as_mut_ptr(), true)
    })?;
    Ok(bytes)
}

/// The bytes of each block of a region; one of `even` equal blocks if it has no counts.
fn lengths(region: &Region, even: usize) -> Vec<usize> {
    match region.counts {
        Some(counts) => (counts
            .iter()
            .map(|count| count as usize * region.datatype.size))
        .collect(),
        None => vec![region.bytes / even; even],
    }
}

impl Work {
    /// Where this rank's block to itself lies in the packed input and in the packed output, if
    /// the two differ in size and the call can go on all the same.
    fn misfit(&self) -> Option<[Range<usize>; 2]> {
        let (source, target) = self.source.zip(self.target).filter(|_| !self.in_place)?;
        let places = match self.kind {
            // Where the root's two counts differ, nothing says which of them the others have.
            Kind::Gather if source.bytes > 0 => return None,
            Kind::Gather | Kind::Allgather => self.size,
            Kind::Gatherv | Kind::Allgatherv | Kind::Scatterv | Kind::Alltoallv => 1,
            _ => return None,
        };
        let [sent, place] = [lengths(&source, 1), lengths(&target, places)].map(|lengths| {
            let own = self.rank.min(lengths.len() - 1);
            let start = lengths[..own].iter().sum();
            start..start + lengths[own]
        });
        (sent.len() != place.len()).then_some([sent, place])
    }

    /// Runs the collective on a packed input, and gives its packed result. The memory that
    /// `run` is given stays valid for as long as those two.
    ///
    /// # Safety
    /// The program's memory is valid.
    pub(crate) unsafe fn run_packed(
        &self,
        input: &mut Vec<u8>,
        types: &Datatypes,
        run: &impl Runner,
    ) -> io::Result<Vec<u8>> {
        let view = |bytes: &mut Vec<u8>| View {
            start: bytes.as_mut_ptr(),
            bytes: bytes.len(),
            is_copy: true,
        };
        if self.in_place {
            input.resize(self.bytes(), 0);
            let whole = view(input);
            return self
                .run_on(&whole, &whole, run)
                .map(|()| std::mem::take(input));
        }
        // SAFETY: the caller's promise.
        let mut output = unsafe { pack(self.target, types) }?;
        let (Some([sent, place]), Some(source)) = (self.misfit(), &self.source) else {
            self.run_on(&view(input), &view(&mut output), run)?;
            return Ok(output);
        };
        // What a short block does not reach stays as this rank has it.
        let (mut block, common) = (output[place.clone()].to_vec(), sent.len().min(place.len()));
        block[..common].copy_from_slice(&input[sent.start..][..common]);
        input.splice(sent, block);
        let mut counts = lengths(source, 1);
        let own = self.rank.min(counts.len() - 1);
        counts[own] = place.len();
        let with_counts = |collective: &Collective, buffers: &Buffers| {
            let mut collective = collective.clone();
            if let Collective::Scatterv { blocks: sent, .. } | Collective::Alltoallv { sent, .. } =
                &mut collective
            {
                *sent = Blocks::new(&counts);
            }
            run(&collective, buffers)
        };
        self.run_on(&view(input), &view(&mut output), &with_counts)?;
        Ok(output)
    }

    /// Runs a call that the collectives have refused as it stood.
    ///
    /// # Safety
    /// The program's memory is valid.
    #[cold]
    pub(crate) unsafe fn run_refused(&self, types: &Datatypes, run: &dyn Runner) -> io::Result<()> {
        // SAFETY: the caller's promise, and the result is at least as large as the target.
        unsafe {
            let mut result = self.run_packed(&mut pack(self.source, types)?, types, &run)?;
            if let Some(target) = self.target {
                target.convert(types, result.as_mut_ptr(), false)?;
            }
        }
        self.check_truncation()
    }

    /// Fails if this rank's block to itself had to be cut.
    pub(crate) fn check_truncation(&self) -> io::Result<()> {
        match self.misfit().map(|ranges| ranges.map(|range| range.len())) {
            // The hosts pass over a block that has no place at all.
            Some([sent, room]) if sent > room && room > 0 => {
                Err(io::Error::other(Truncated { sent, room }))
            }
            _ => Ok(()),
        }
    }
}
