//! The functions that the library exports.
//!
//! Each has both its names. Fortran's bindings and profilers call `PMPI_Bcast` where C calls
//! `MPI_Bcast`, and their calls match each other across ranks. By then the bindings have turned
//! handles and `MPI_IN_PLACE` into C's, so Fortran needs no entry points of its own.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use prun_coll::Kind;

use crate::call::Call;
use crate::symbols::Function;
use crate::{layer, narrow, start};

/// Exports `$body` as `PMPI_$name` and `MPI_$name`. It can name `FUNCTION` and its `Signature`.
macro_rules! export {
    ($name:expr, ($($argument:ident: $type:ty),*) $body:block) => {
        pub(super) type Signature = unsafe extern "C" fn($($type),*) -> c_int;
        pub(super) static FUNCTION: Function = Function::new(concat!("PMPI_", $name, "\0"));

        unsafe extern "C" fn ours($($argument: $type),*) -> c_int $body

        #[unsafe(export_name = concat!("PMPI_", $name))]
        unsafe extern "C" fn profiled($($argument: $type),*) -> c_int {
            // SAFETY: the program's own call.
            unsafe { ours($($argument),*) }
        }

        #[unsafe(export_name = concat!("MPI_", $name))]
        unsafe extern "C" fn plain($($argument: $type),*) -> c_int {
            let first = FUNCTION.first(ours as *mut c_void);
            // SAFETY: the program's own call, to a function of the same name.
            unsafe { transmute::<*mut c_void, Signature>(first)($($argument),*) }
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

/// One spelling of a collective. `$otherwise` stands in if the host lacks it.
macro_rules! spelling {
    ($name:expr, $kind:ident, $count:ty, $otherwise:expr, $($argument:ident)*) => {
        export!($name, ($($argument: parameter!($argument, $count)),*) {
            let mut call = Call::new(Kind::$kind, size_of::<$count>() == 8);
            $(call.$argument = $argument.into();)*
            // SAFETY: the program's own call, for us or else for a function of the same name.
            unsafe {
                layer::serve(&call, move || {
                    transmute::<*mut c_void, Signature>(FUNCTION.host($otherwise))($($argument),*)
                })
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
                unsafe extern "C" fn narrowed($($argument: parameter!($argument, i64)),*) -> c_int {
                    let mut call = Call::new(Kind::$kind, true);
                    $(call.$argument = $argument;)*
                    // SAFETY: the program's own call, with the same counts in ints.
                    unsafe {
                        let host = transmute::<*mut c_void, super::Signature>(super::FUNCTION.host(None));
                        narrow::pass_on(call, &|call| host($(call.$argument as _),*))
                    }
                }
            }
        }
    )*};
}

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
    export!("Init", (count: *mut c_int, words: *mut c_void) {
        // SAFETY: the program's own call, to a function of the same name.
        start::after(|| unsafe { transmute::<*mut c_void, Signature>(FUNCTION.host(None))(count, words) })
    });
}

mod init_thread {
    use super::*;
    export!("Init_thread", (count: *mut c_int, words: *mut c_void, wanted: c_int, given: *mut c_int) {
        // SAFETY: the program's own call, to a function of the same name.
        start::after(|| unsafe {
            transmute::<*mut c_void, Signature>(FUNCTION.host(None))(count, words, wanted, given)
        })
    });
}
