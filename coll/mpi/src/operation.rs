//! This rank's part of a non-blocking or persistent call, which can be posted any number of times.

use std::cell::Cell;
use std::io;

use prun_coll::raw::{Buffers, Request};
use prun_coll::{Collective, Team};

use crate::datatypes::Datatypes;
use crate::packed::pack;
use crate::region::Region;
use crate::work::{Runner, Work};

pub(crate) struct Operation {
    pub(crate) work: Work,
    pub(crate) team: Team,
    /// It comes before the copies, since dropping it waits until it no longer uses them.
    request: Option<Request>,
    /// The packed input and result, unless the call runs on the program's own memory.
    copies: Option<[Vec<u8>; 2]>,
}

/// A runner that only makes the request, and leaves it in `made`.
fn preparing(team: &Team, made: &Cell<Option<Request>>) -> impl Runner {
    move |collective: &Collective, buffers: &Buffers| {
        let request = Request::new(team, collective, buffers).map_err(io::Error::other)?;
        made.set(Some(request));
        Ok(())
    }
}

impl Operation {
    pub(crate) fn new(work: Work, team: Team, types: &Datatypes) -> Self {
        let made = Cell::new(None);
        // What cannot run as it stands gets copies, and any error comes again when it is posted.
        let _ = work.run_directly(types, &preparing(&team, &made));
        let request = made.take();
        Self {
            work,
            team,
            copies: request.is_none().then(Default::default),
            request,
        }
    }

    /// Whether each post packs the program's data.
    pub(crate) fn packs(&self) -> bool {
        self.copies.is_some()
    }

    /// Where the result belongs, if it takes the host to unpack it.
    pub(crate) fn target_with_gaps(&self) -> Option<Region> {
        let needs_host = |it: &Region| self.packs() && !it.datatype.predefined && it.bytes > 0;
        self.work.target.filter(needs_host)
    }

    /// # Safety
    /// The program's buffers are valid until `test` has given an outcome, and its types are now.
    pub(crate) unsafe fn post(&mut self, types: &Datatypes) -> io::Result<()> {
        if let Some([input, result]) = &mut self.copies {
            let made = Cell::new(None);
            self.request = None;
            // SAFETY: the caller's promise.
            unsafe {
                *input = pack(self.work.source, types)?;
                *result = (self.work).run_packed(input, types, &preparing(&self.team, &made))?;
            }
            self.request = made.take();
        }
        let request = self.request.as_mut().ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the caller's promise, and the copies stay until the request has ended.
        unsafe { request.post() }.map_err(io::Error::other)
    }

    /// Makes progress. Once the call has ended, gives its outcome and the packed bytes that belong
    /// in `target_with_gaps`.
    pub(crate) fn test(&mut self, types: &Datatypes) -> Option<(io::Result<()>, Vec<u8>)> {
        match self.request.as_mut().map_or(Ok(true), Request::test) {
            Ok(false) => return None,
            Ok(true) => {}
            Err(error) => return Some((Err(io::Error::other(error)), Vec::new())),
        }
        let Some([_, mut result]) = self.copies.as_mut().map(std::mem::take) else {
            return Some((Ok(()), Vec::new()));
        };
        let fitted = self.work.check_truncation();
        if self.target_with_gaps().is_some() {
            return Some((fitted, result));
        }
        let target = self.work.target.filter(|it| it.bytes > 0);
        // SAFETY: `post` was promised the buffer. Its type is predefined, so this only copies.
        let copy = |it: Region| unsafe { it.convert(types, result.as_mut_ptr(), false) };
        Some((target.map_or(Ok(()), copy).and(fitted), Vec::new()))
    }
}
