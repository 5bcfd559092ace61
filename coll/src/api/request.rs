//! Non-blocking and persistent collectives.

use super::raw::{self, Buffers};
use crate::{Collective, Element, Result, Team};

/// A collective with its buffers, which can be posted any number of times.
///
/// It owns the buffers, so they are safe even if the request is forgotten. Dropping a request
/// that is in flight waits for it. It advances while this thread tests or waits for any
/// collective, on any team.
pub struct Request<T: Element> {
    raw: raw::Request,
    input: Vec<T>,
    output: Vec<T>,
    in_place: bool,
}

impl Team {
    /// Prepares a collective. Nothing is sent until [`Request::post`].
    pub fn init<T: Element>(
        &self,
        collective: Collective,
        input: Vec<T>,
        output: Vec<T>,
    ) -> Result<Request<T>> {
        Request::new(self, &collective, input, output, false)
    }

    /// Prepares a collective with one buffer as input and output.
    pub fn init_in_place<T: Element>(
        &self,
        collective: Collective,
        data: Vec<T>,
    ) -> Result<Request<T>> {
        Request::new(self, &collective, Vec::new(), data, true)
    }
}

impl<T: Element> Request<T> {
    fn new(
        team: &Team,
        collective: &Collective,
        input: Vec<T>,
        mut output: Vec<T>,
        in_place: bool,
    ) -> Result<Self> {
        // `Vec::as_mut_ptr` makes no reference, so later borrows of the elements leave it valid.
        let mut buffers = Buffers::new(
            T::DATATYPE,
            input.as_ptr().cast(),
            input.len(),
            output.as_mut_ptr().cast(),
            output.len(),
        )
        .holding::<T>();
        buffers.in_place = in_place;
        Ok(Self {
            raw: raw::Request::on_host(team, collective, &buffers)?,
            input,
            output,
            in_place,
        })
    }

    /// Starts the collective. Members post in the same order, counting blocking calls too.
    pub fn post(&mut self) -> Result<()> {
        // SAFETY: the vectors are never resized, and are neither lent out nor freed in flight.
        unsafe { self.raw.post() }
    }

    /// Makes progress, and says whether the collective has ended.
    pub fn test(&mut self) -> Result<bool> {
        self.raw.test()
    }

    /// Blocks until the collective has ended.
    pub fn wait(&mut self) -> Result<()> {
        self.raw.wait()
    }

    fn assert_idle(&self) {
        assert!(
            !self.raw.is_in_flight(),
            "a request's buffers were asked for before `wait` or `test` saw it end"
        );
    }

    /// The input, to be filled for the next post.
    ///
    /// # Panics
    /// While the request is in flight; so do the other accessors.
    pub fn input_mut(&mut self) -> &mut [T] {
        self.assert_idle();
        if self.in_place {
            &mut self.output
        } else {
            &mut self.input
        }
    }

    /// The result.
    pub fn output(&self) -> &[T] {
        self.assert_idle();
        &self.output
    }

    /// Gives back the input, which is empty if in place, and the output.
    pub fn into_buffers(mut self) -> (Vec<T>, Vec<T>) {
        self.assert_idle();
        (
            std::mem::take(&mut self.input),
            std::mem::take(&mut self.output),
        )
    }
}

impl<T: Element> Drop for Request<T> {
    fn drop(&mut self) {
        // The buffers leak if the wait panics, or cannot run because this is inside the collective.
        let buffers = std::mem::ManuallyDrop::new((
            std::mem::take(&mut self.input),
            std::mem::take(&mut self.output),
        ));
        self.raw.settle();
        if !self.raw.is_in_flight() {
            drop(std::mem::ManuallyDrop::into_inner(buffers));
        }
    }
}
