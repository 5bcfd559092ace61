//! The functions that the library exports.
//!
//! Each has both its names. Fortran's bindings and profilers call `PMPI_Bcast` where C calls
//! `MPI_Bcast`, and their calls match each other across ranks. By then the bindings have turned
//! handles and `MPI_IN_PLACE` into C's, so Fortran needs no entry points of its own.
//!
//! They let exceptions through, since an error handler of a C++ program may throw one.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use prun_coll::Kind;

use crate::call::Call;
use crate::profile::timer::{self, Tally};
use crate::symbols::Name;
use crate::{layer, narrow, start};

/// Defines `$function`, which jumps to the address that `$find` gives at its first call.
macro_rules! forward {
    ($(#[$attribute:meta])* $function:ident($($argument:ident: $type:ty),*) => $find:expr) => {
        $(#[$attribute])*
        pub(super) unsafe extern "C-unwind" fn $function($($argument: $type),*) -> c_int {
            type Signature = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static TARGET: AtomicPtr<c_void> = AtomicPtr::new(find as *mut c_void);

            unsafe extern "C-unwind" fn find($($argument: $type),*) -> c_int {
                TARGET.store($find, Relaxed);
                // SAFETY: the same call again.
                unsafe { $function($($argument),*) }
            }

            // SAFETY: the program's own call, to a function with these parameters.
            unsafe { transmute::<*mut c_void, Signature>(TARGET.load(Relaxed))($($argument),*) }
        }
    };
}

/// Exports `$body` as `PMPI_$name` and `MPI_$name`. It can call `host`, for which `$otherwise`
/// stands in if the MPI lacks it. `$polls` says that programs call it in a loop in order to wait.
macro_rules! export {
    ($name:expr, $otherwise:expr, $parameters:tt $body:block) => {
        export!($name, $otherwise, false, $parameters $body);
    };
    ($name:expr, $otherwise:expr, $polls:expr, ($($argument:ident: $type:ty),*) $body:block) => {
        const NAME: Name = Name(concat!("PMPI_", $name, "\0"));

        forward!(#[inline(always)] host($($argument: $type),*) => NAME.host($otherwise));

        #[inline(always)]
        unsafe extern "C-unwind" fn untimed($($argument: $type),*) -> c_int $body

        #[cold]
        #[inline(never)]
        unsafe extern "C-unwind" fn timed($($argument: $type),*) -> c_int {
            static TALLY: Tally = Tally::new(concat!("MPI_", $name), $polls);
            // SAFETY: the program's own call.
            TALLY.time(|| unsafe { untimed($($argument),*) })
        }

        #[inline(always)]
        unsafe extern "C-unwind" fn ours($($argument: $type),*) -> c_int {
            // SAFETY: the program's own call.
            unsafe {
                match timer::is_on() {
                    false => untimed($($argument),*),
                    true => timed($($argument),*),
                }
            }
        }

        #[unsafe(export_name = concat!("PMPI_", $name))]
        unsafe extern "C-unwind" fn profiled($($argument: $type),*) -> c_int {
            // SAFETY: the program's own call.
            unsafe { ours($($argument),*) }
        }

        /// Whether no other library has the plain name. A test is cheaper than a further jump.
        static IS_ALONE: AtomicBool = AtomicBool::new(false);

        forward!(#[inline(never)] first($($argument: $type),*) => NAME.other().unwrap_or_else(|| {
            IS_ALONE.store(true, Relaxed);
            ours as *mut c_void
        }));

        #[unsafe(export_name = concat!("MPI_", $name))]
        unsafe extern "C-unwind" fn plain($($argument: $type),*) -> c_int {
            // SAFETY: the program's own call.
            unsafe {
                match IS_ALONE.load(Relaxed) {
                    true => ours($($argument),*),
                    false => first($($argument),*),
                }
            }
        }
    };
}

/// A parameter's type, by its name and the type of counts.
macro_rules! parameter {
    (sendcount, $count:ty) => { $count };
    (recvcount, $count:ty) => { $count };
    (sendtype, $count:ty) => { usize };
    (recvtype, $count:ty) => { usize };
    (op, $count:ty) => { usize };
    (comm, $count:ty) => { usize };
    (root, $count:ty) => { c_int };
    ($pointer:ident, $count:ty) => { *mut u8 };
}

/// One spelling of a collective. A call that is passed on leaves as early as it can, since `serve`
/// needs a large frame.
macro_rules! spelling {
    ($name:expr, $kind:ident, $count:ty, $otherwise:expr, $($argument:ident)*) => {
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "they are MPI's")]
        fn describe($($argument: parameter!($argument, $count)),*) -> Call {
            let mut call = Call::new(Kind::$kind, size_of::<$count>() == 8);
            $(call.$argument = $argument.into();)*
            call
        }

        #[inline(never)]
        unsafe extern "C-unwind" fn serve($($argument: parameter!($argument, $count)),*) -> c_int {
            // SAFETY: the program's own call.
            unsafe { layer::serve(&describe($($argument),*), move || host($($argument),*)) }
        }

        export!($name, $otherwise, ($($argument: parameter!($argument, $count)),*) {
            // SAFETY: the program's own call.
            unsafe {
                match layer::surely_passes(&describe($($argument),*)) {
                    true => host($($argument),*),
                    false => serve($($argument),*),
                }
            }
        });
    };
}

/// Collectives with counts: each in MPI 3's spelling and in MPI 4's, with large counts.
macro_rules! collectives {
    ($($module:ident = $name:literal, $kind:ident($($argument:ident)*);)*) => {$(
        #[allow(clippy::useless_conversion, clippy::unnecessary_cast, reason = "only counts need it")]
        mod $module {
            use super::*;

            spelling!($name, $kind, c_int, None, $($argument)*);

            mod large {
                use super::*;

                spelling!(concat!($name, "_c"), $kind, i64, Some(narrowed as *mut c_void), $($argument)*);

                /// Programs such as mpi4py use this spelling if the process has it, as it now does.
                unsafe extern "C-unwind" fn narrowed($($argument: parameter!($argument, i64)),*) -> c_int {
                    let call = describe($($argument),*);
                    // SAFETY: the program's own call, with the same counts in ints.
                    unsafe { narrow::pass_on(call, &|call| super::host($(call.$argument as _),*)) }
                }
            }
        }
    )*};
}

mod requests;
mod waits;

mod barrier {
    use super::*;
    spelling!("Barrier", Barrier, c_int, None, comm);
}

collectives! {
    bcast = "Bcast", Bcast(recvbuf recvcount recvtype root comm);
    reduce = "Reduce", Reduce(sendbuf recvbuf recvcount recvtype op root comm);
    allreduce = "Allreduce", Allreduce(sendbuf recvbuf recvcount recvtype op comm);
    gather = "Gather", Gather(sendbuf sendcount sendtype recvbuf recvcount recvtype root comm);
    gatherv = "Gatherv", Gatherv(sendbuf sendcount sendtype recvbuf recvcounts rdispls recvtype root comm);
    scatter = "Scatter", Scatter(sendbuf sendcount sendtype recvbuf recvcount recvtype root comm);
    scatterv = "Scatterv", Scatterv(sendbuf sendcounts sdispls sendtype recvbuf recvcount recvtype root comm);
    allgather = "Allgather", Allgather(sendbuf sendcount sendtype recvbuf recvcount recvtype comm);
    allgatherv = "Allgatherv", Allgatherv(sendbuf sendcount sendtype recvbuf recvcounts rdispls recvtype comm);
    alltoall = "Alltoall", Alltoall(sendbuf sendcount sendtype recvbuf recvcount recvtype comm);
    alltoallv = "Alltoallv", Alltoallv(sendbuf sendcounts sdispls sendtype recvbuf recvcounts rdispls recvtype comm);
    reduce_scatter_block = "Reduce_scatter_block", ReduceScatter(sendbuf recvbuf recvcount recvtype op comm);
    reduce_scatter = "Reduce_scatter", ReduceScatterv(sendbuf recvbuf recvcounts recvtype op comm);
    scan = "Scan", Scan(sendbuf recvbuf recvcount recvtype op comm);
    exscan = "Exscan", Exscan(sendbuf recvbuf recvcount recvtype op comm);
}

mod init {
    use super::*;
    export!("Init", None, (count: *mut c_int, words: *mut c_void) {
        // SAFETY: the program's own call.
        start::after(|| unsafe { host(count, words) })
    });
}

mod init_thread {
    use super::*;
    export!("Init_thread", None, (count: *mut c_int, words: *mut c_void, wanted: c_int, given: *mut c_int) {
        // SAFETY: the program's own call.
        start::after(|| unsafe { host(count, words, wanted, given) })
    });
}
