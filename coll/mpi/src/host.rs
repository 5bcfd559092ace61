//! The program's own MPI, in any of three ABIs. A handle is an int in MPICH's, and a pointer in
//! Open MPI's and in the standard one. Each travels in one word, so one declaration of a function
//! serves.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{io, ptr};

use crate::symbols::{self, Address, Object};

pub(crate) type Handle = usize;

pub(crate) const SUCCESS: c_int = 0;
/// The class of a bad count, in every ABI.
pub(crate) const ERR_COUNT: c_int = 2;
const UNDEFINED: c_int = -32766;

/// Room for any ABI's `MPI_Status`.
pub(crate) type Status = [u64; 4];
type CopyAttribute = extern "C" fn(Handle, c_int, usize, usize, usize, &mut c_int) -> c_int;
pub(crate) type DeleteAttribute = extern "C" fn(Handle, c_int, usize, usize) -> c_int;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Abi {
    OpenMpi,
    Mpich,
    /// The one that MPI 5 defines, in `libmpi_abi`.
    Standard,
}

impl Abi {
    /// Returns the ABI of the library that has MPI's functions, and the file that has its objects.
    fn of(library: &Object) -> Option<(Self, Object)> {
        // The standard fixes this name. The symbols do not tell, since the library is built from
        // the same sources as its maker's other one.
        if library.is_called("libmpi_abi") {
            return is_standard_1(library).then(|| (Self::Standard, library.clone()));
        }
        if library.defines(c"MPIR_Dup_fn").is_some() {
            return Some((Self::Mpich, library.clone()));
        }
        // Open MPI 6 keeps its objects in a second library, which serves both its ABIs.
        let objects = Object::of(library.reaches(c"ompi_mpi_comm_world")?)?;
        (objects == *library || objects.is_called("libopen_mpi"))
            .then_some((Self::OpenMpi, objects))
    }
}

/// Drafts of the standard ABI had other constants, and lack this function.
fn is_standard_1(library: &Object) -> bool {
    type GetVersion = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;
    library
        .defines(c"PMPI_Abi_get_version")
        .is_some_and(|function| {
            let mut major = 0;
            // SAFETY: the standard gives it these parameters, and allows the call at any time.
            unsafe {
                std::mem::transmute::<*mut c_void, GetVersion>(function.as_ptr())(
                    &mut major, &mut 0,
                )
            };
            major == 1
        })
}

/// A predefined object: the end of its name in Open MPI, its value in MPICH, and its value in the
/// standard ABI, or 0 where it is not to be used.
#[derive(Clone, Copy)]
pub(crate) struct Constant(pub(crate) &'static str, pub(crate) u32, pub(crate) u32);

/// Whose algorithms ours compete with. MPICH's other descendants count as MPICH.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Vendor {
    OpenMpi,
    Mpich,
    Intel,
}

macro_rules! functions {
    ($($field:ident = $name:literal($($argument:ty),*);)*) => {
        /// The host's functions that we call for ourselves. They are its own, also where we replace
        /// them.
        pub(crate) struct Functions {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &Object) -> Option<Self> {
                Some(Self {$(
                    // SAFETY: the MPI standard gives the function these parameters.
                    $field: unsafe {
                        type Signature = unsafe extern "C" fn($($argument),*) -> c_int;
                        std::mem::transmute::<*mut c_void, Signature>(library.defines($name)?.as_ptr())
                    },
                )*})
            }
        }
    };
}

functions! {
    abort = c"PMPI_Abort"(Handle, c_int);
    allgather = c"PMPI_Allgather"(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    allreduce = c"PMPI_Allreduce"(*const i64, *mut i64, c_int, Handle, Handle, Handle);
    call_errhandler = c"PMPI_Comm_call_errhandler"(Handle, c_int);
    comm_create_keyval = c"PMPI_Comm_create_keyval"(CopyAttribute, DeleteAttribute, &mut c_int, usize);
    comm_free = c"PMPI_Comm_free"(&mut Handle);
    comm_get_attr = c"PMPI_Comm_get_attr"(Handle, c_int, &mut usize, &mut c_int);
    comm_group = c"PMPI_Comm_group"(Handle, &mut Handle);
    comm_idup = c"PMPI_Comm_idup"(Handle, *mut Handle, &mut Handle);
    comm_rank = c"PMPI_Comm_rank"(Handle, &mut c_int);
    comm_remote_size = c"PMPI_Comm_remote_size"(Handle, &mut c_int);
    comm_set_attr = c"PMPI_Comm_set_attr"(Handle, c_int, usize);
    comm_size = c"PMPI_Comm_size"(Handle, &mut c_int);
    comm_split = c"PMPI_Comm_split"(Handle, c_int, c_int, &mut Handle);
    comm_test_inter = c"PMPI_Comm_test_inter"(Handle, &mut c_int);
    get_library_version = c"PMPI_Get_library_version"(*mut u8, &mut c_int);
    group_free = c"PMPI_Group_free"(&mut Handle);
    translate_ranks = c"PMPI_Group_translate_ranks"(Handle, c_int, *const c_int, Handle, *mut c_int);
    iallgather = c"PMPI_Iallgather"(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle, &mut Handle);
    iallreduce = c"PMPI_Iallreduce"(*const i64, *mut i64, c_int, Handle, Handle, Handle, &mut Handle);
    igather = c"PMPI_Igather"(*const u8, c_int, Handle, *mut u8, c_int, Handle, c_int, Handle, &mut Handle);
    iprobe = c"PMPI_Iprobe"(c_int, c_int, Handle, &mut c_int, &mut Status);
    irecv = c"PMPI_Irecv"(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    isend = c"PMPI_Isend"(*const u8, c_int, Handle, c_int, c_int, Handle, &mut Handle);
    pack = c"PMPI_Pack"(*const u8, c_int, Handle, *mut u8, c_int, &mut c_int, Handle);
    query_thread = c"PMPI_Query_thread"(&mut c_int);
    recv_init = c"PMPI_Recv_init"(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    request_free = c"PMPI_Request_free"(&mut Handle);
    sendrecv = c"PMPI_Sendrecv"(*const u8, c_int, Handle, c_int, c_int, *mut u8, c_int, Handle, c_int, c_int, Handle, &mut Status);
    test = c"PMPI_Test"(&mut Handle, &mut c_int, &mut Status);
    type_commit = c"PMPI_Type_commit"(&mut Handle);
    type_contiguous = c"PMPI_Type_contiguous"(c_int, Handle, &mut Handle);
    type_create_hindexed = c"PMPI_Type_create_hindexed"(c_int, *const c_int, *const isize, Handle, &mut Handle);
    type_create_keyval = c"PMPI_Type_create_keyval"(CopyAttribute, DeleteAttribute, &mut c_int, usize);
    type_free = c"PMPI_Type_free"(&mut Handle);
    type_get_attr = c"PMPI_Type_get_attr"(Handle, c_int, &mut usize, &mut c_int);
    type_get_extent = c"PMPI_Type_get_extent"(Handle, &mut isize, &mut isize);
    type_get_true_extent = c"PMPI_Type_get_true_extent"(Handle, &mut isize, &mut isize);
    type_set_attr = c"PMPI_Type_set_attr"(Handle, c_int, usize);
    type_size = c"PMPI_Type_size_x"(Handle, &mut i64);
    unpack = c"PMPI_Unpack"(*const u8, c_int, &mut c_int, *mut u8, c_int, Handle, Handle);
}

pub(crate) struct Host {
    pub(crate) abi: Abi,
    /// The file that has the predefined objects.
    objects: Object,
    pub(crate) mpi: Functions,
    /// The bits of a word that belong to a handle; the rest of an int's register is undefined.
    pub(crate) handle_bits: usize,
    pub(crate) in_place: usize,
    pub(crate) err_other: c_int,
    pub(crate) err_truncate: c_int,
    /// What the root of an intercommunicator's collective gives as the root.
    pub(crate) root: c_int,
    any_source: c_int,
    any_tag: c_int,
    pub(crate) thread_multiple: c_int,
    pub(crate) world: Handle,
    pub(crate) comm_self: Handle,
    pub(crate) comm_null: Handle,
    pub(crate) datatype_null: Handle,
    pub(crate) byte: Handle,
    int64: Handle,
    pub(crate) max: Handle,
    pub(crate) sum: Handle,
}

fn predefined(abi: Abi, objects: &Object, constant: Constant) -> Option<Handle> {
    let name = match (abi, constant) {
        (Abi::OpenMpi, Constant(name, ..)) => CString::new(format!("ompi_mpi_{name}")).ok()?,
        (Abi::Mpich, Constant(_, value, _)) | (Abi::Standard, Constant(.., value)) => {
            return (value != 0).then_some(value as Handle);
        }
    };
    // A program may hold the one copy of the object that counts.
    let found = symbols::global(&name).or_else(|| objects.defines(&name))?;
    Some(found.as_ptr().expose_provenance())
}

pub(crate) extern "C" fn never_copy(
    _: Handle,
    _: c_int,
    _: usize,
    _: usize,
    _: usize,
    copied: &mut c_int,
) -> c_int {
    *copied = 0;
    SUCCESS
}

pub(crate) fn checked(code: c_int) -> io::Result<()> {
    match code {
        SUCCESS => Ok(()),
        _ => Err(io::Error::other(format!("the MPI gave error {code}"))),
    }
}

impl Host {
    /// `None` if its ABI is none of the three.
    pub(crate) fn get() -> Option<&'static Host> {
        static HOST: OnceLock<Option<Host>> = OnceLock::new();
        HOST.get_or_init(Self::find).as_ref()
    }

    fn find() -> Option<Self> {
        let library = Object::of(symbols::next(c"PMPI_Comm_rank")?)?;
        let (abi, objects) = Abi::of(&library)?;
        let object =
            |name, mpich, standard| predefined(abi, &objects, Constant(name, mpich, standard));
        let (handle_bits, in_place, err_truncate, err_other, root) = match abi {
            Abi::OpenMpi | Abi::Standard => (usize::MAX, 1, 15, 16, -4),
            Abi::Mpich => (u32::MAX as usize, usize::MAX, 14, 15, -3),
        };
        let (any_source, any_tag, thread_multiple) = match abi {
            Abi::OpenMpi => (-1, -1, 3),
            Abi::Mpich => (-2, -1, 3),
            Abi::Standard => (-1, -2, 4096),
        };
        Some(Self {
            abi,
            mpi: Functions::find(&library)?,
            handle_bits,
            in_place,
            err_other,
            err_truncate,
            root,
            any_source,
            any_tag,
            thread_multiple,
            world: object("comm_world", 0x4400_0000, 0x101)?,
            comm_self: object("comm_self", 0x4400_0001, 0x102)?,
            comm_null: object("comm_null", 0x0400_0000, 0x100)?,
            datatype_null: object("datatype_null", 0x0c00_0000, 0x200)?,
            byte: object("byte", 0x4c00_010d, 0x247)?,
            int64: object("int64_t", 0x4c00_083a, 0x258)?,
            max: object("op_max", 0x5800_0001, 0x23)?,
            sum: object("op_sum", 0x5800_0003, 0x21)?,
            objects,
        })
    }

    pub(crate) fn predefined(&self, constant: Constant) -> Option<Handle> {
        predefined(self.abi, &self.objects, constant)
    }

    /// All that the MPI says of its release and its build.
    fn description(&self) -> Vec<u8> {
        let mut text = vec![0; 64 << 10];
        // SAFETY: that is several times the longest that any ABI allows.
        unsafe { (self.mpi.get_library_version)(text.as_mut_ptr(), &mut 0) };
        text.truncate(text.iter().position(|&byte| byte == 0).unwrap_or(0));
        text
    }

    /// Whether it is an MPICH or MVAPICH that was built with the ch4 device.
    pub(crate) fn is_ch4(&self) -> bool {
        let is_it = |line: &str| line.contains("PICH Device:") && line.contains("ch4");
        String::from_utf8_lossy(&self.description())
            .lines()
            .any(is_it)
    }

    /// The MPI's name and release, such as `Open MPI v5.0.8`.
    pub(crate) fn version(&self) -> String {
        let text = self.description();
        let first = text.split(|byte| b"\n,".contains(byte)).next();
        let first = String::from_utf8_lossy(first.unwrap_or_default());
        Vec::from_iter(first.split_whitespace()).join(" ")
    }

    pub(crate) fn vendor(&self, version: &str) -> Vendor {
        match self.abi {
            Abi::OpenMpi => Vendor::OpenMpi,
            _ if version.starts_with("Open MPI") => Vendor::OpenMpi,
            _ if version.starts_with("Intel") => Vendor::Intel,
            _ => Vendor::Mpich,
        }
    }

    /// A function of the library with the predefined objects, or of one that it needs.
    pub(crate) fn reaches(&self, name: &CStr) -> Option<Address> {
        self.objects.reaches(name)
    }

    /// One of an array of the program's handles.
    ///
    /// # Safety
    /// The array has such an element.
    #[inline(always)]
    pub(crate) unsafe fn handle_at(&self, array: *const Handle, index: usize) -> Handle {
        // SAFETY: the caller's promise.
        unsafe {
            match self.abi {
                Abi::Mpich => array.cast::<u32>().add(index).read() as Handle,
                _ => array.add(index).read(),
            }
        }
    }

    /// Whether `comm` is worth asking about. The host would end the program over the others.
    pub(crate) fn may_be_comm(&self, comm: Handle) -> bool {
        comm != 0 && comm != self.comm_null
    }

    /// This process's rank, the size of its own group, and that of the other group if there is one.
    pub(crate) fn place(&self, comm: Handle) -> io::Result<(usize, usize, Option<usize>)> {
        let (mut rank, mut size, mut inter, mut remote) = (0, 0, 0, 0);
        // SAFETY: `comm` is the program's or ours, and the rest are results.
        unsafe {
            checked((self.mpi.comm_test_inter)(comm, &mut inter))?;
            checked((self.mpi.comm_rank)(comm, &mut rank))?;
            checked((self.mpi.comm_size)(comm, &mut size))?;
            if inter != 0 {
                checked((self.mpi.comm_remote_size)(comm, &mut remote))?;
            }
        }
        let remote = (inter != 0).then_some(remote as usize);
        Ok((rank as usize, size as usize, remote))
    }

    /// The members' ranks in the communicator `within`; `None` if one is not in that.
    pub(crate) fn members(&self, comm: Handle, size: usize, within: Handle) -> Option<Vec<usize>> {
        let own: Vec<c_int> = (0..size as c_int).collect();
        let (mut found, mut group, mut outer) = (vec![UNDEFINED; size], 0, 0);
        // SAFETY: both lists hold `size` ranks.
        unsafe {
            checked((self.mpi.comm_group)(comm, &mut group)).ok()?;
            checked((self.mpi.comm_group)(within, &mut outer)).ok()?;
            let count = size as c_int;
            (self.mpi.translate_ranks)(group, count, own.as_ptr(), outer, found.as_mut_ptr());
            (self.mpi.group_free)(&mut group);
            (self.mpi.group_free)(&mut outer);
        }
        found.into_iter().map(|it| it.try_into().ok()).collect()
    }

    /// Lets the host move its messages. None is ever sent on `quiet`, and a probe that finds one
    /// may make no progress.
    pub(crate) fn progress(&self, quiet: Handle) {
        // SAFETY: the last two are results.
        unsafe { (self.mpi.iprobe)(self.any_source, self.any_tag, quiet, &mut 0, &mut [0; 4]) };
    }

    /// Starts a request and waits for it. Unlike some hosts' own waits, this gives way to ranks
    /// that share the core. `slow` is called once if it takes ten seconds.
    fn complete(&self, start: impl FnOnce(&mut Handle) -> c_int, slow: fn()) -> io::Result<()> {
        let (mut request, mut done, mut began, mut slow) = (0, 0, None, Some(slow));
        checked(start(&mut request))?;
        for round in 0u64.. {
            // SAFETY: the host has just made the request.
            checked(unsafe { (self.mpi.test)(&mut request, &mut done, &mut [0; 4]) })?;
            if done != 0 {
                break;
            }
            if round >= 32 {
                std::thread::yield_now();
                let waited = began.get_or_insert_with(Instant::now).elapsed();
                slow.take_if(|_| waited > Duration::from_secs(10))
                    .inspect(|slow| slow());
            }
        }
        Ok(())
    }

    pub(crate) fn allgather(&self, comm: Handle, own: &[u8], all: &mut [u8]) -> io::Result<()> {
        assert_eq!(all.len(), own.len() * self.place(comm)?.1);
        let (len, byte, all) = (own.len() as c_int, self.byte, all.as_mut_ptr());
        // SAFETY: the lengths fit, and both buffers outlive the wait.
        let start = |request: &mut Handle| unsafe {
            (self.mpi.iallgather)(own.as_ptr(), len, byte, all, len, byte, comm, request)
        };
        self.complete(start, || {})
    }

    /// Gives rank 0 every rank's bytes, padded with zeros to the length of the longest.
    pub(crate) fn collect(
        &self,
        comm: Handle,
        mut own: Vec<u8>,
    ) -> io::Result<Option<Vec<Vec<u8>>>> {
        let (rank, size, _) = self.place(comm)?;
        let longest = self.allreduce(comm, self.max, &[own.len().max(1) as i64])?[0] as usize;
        own.resize(longest, 0);
        let mut all = vec![0; if rank == 0 { longest * size } else { 0 }];
        let (len, byte, place) = (longest as c_int, self.byte, all.as_mut_ptr());
        // SAFETY: the lengths fit, and both buffers outlive the wait.
        let start = |request: &mut Handle| unsafe {
            (self.mpi.igather)(own.as_ptr(), len, byte, place, len, byte, 0, comm, request)
        };
        self.complete(start, || {})?;
        Ok((rank == 0).then(|| all.chunks(longest).map(Vec::from).collect()))
    }

    /// `op` is [`Self::max`] or [`Self::sum`].
    pub(crate) fn allreduce(&self, comm: Handle, op: Handle, own: &[i64]) -> io::Result<Vec<i64>> {
        self.allreduce_watched(comm, op, own, || {})
    }

    /// `slow` is called once if it takes ten seconds.
    pub(crate) fn allreduce_watched(
        &self,
        comm: Handle,
        op: Handle,
        own: &[i64],
        slow: fn(),
    ) -> io::Result<Vec<i64>> {
        let mut all = vec![0; own.len()];
        let (count, result) = (own.len() as c_int, all.as_mut_ptr());
        // SAFETY: both buffers hold `count` numbers, and outlive the wait.
        let start = |request: &mut Handle| unsafe {
            (self.mpi.iallreduce)(own.as_ptr(), result, count, self.int64, op, comm, request)
        };
        self.complete(start, slow).map(|()| all)
    }

    /// An allgather on a communicator of the program's. It blocks, as the call that it stands in
    /// does: in Open MPI, a non-blocking one can be mistaken for a step of a pending
    /// `MPI_Comm_idup`.
    pub(crate) fn gather_on(&self, comm: Handle, own: &[u8], all: &mut [u8]) -> io::Result<()> {
        assert_eq!(all.len(), own.len() * self.place(comm)?.1);
        let (len, byte) = (own.len() as c_int, self.byte);
        // SAFETY: the lengths fit.
        checked(unsafe {
            (self.mpi.allgather)(own.as_ptr(), len, byte, all.as_mut_ptr(), len, byte, comm)
        })
    }

    /// The greatest of each number, likewise.
    pub(crate) fn greatest_on<const N: usize>(
        &self,
        comm: Handle,
        own: [i64; N],
    ) -> io::Result<[i64; N]> {
        let (mut all, count) = ([0; N], N as c_int);
        // SAFETY: both arrays hold `count` numbers.
        checked(unsafe {
            (self.mpi.allreduce)(
                own.as_ptr(),
                all.as_mut_ptr(),
                count,
                self.int64,
                self.max,
                comm,
            )
        })?;
        Ok(all)
    }

    pub(crate) fn duplicate(&self, comm: Handle) -> io::Result<Handle> {
        let mut copy = 0;
        let place = ptr::from_mut(&mut copy);
        // SAFETY: the result's place outlives the wait.
        let start = |request: &mut Handle| unsafe { (self.mpi.comm_idup)(comm, place, request) };
        self.complete(start, || {}).map(|()| copy)
    }

    /// The communicator of the ranks that give the same colour, in the order that they have in
    /// `comm`.
    pub(crate) fn split(&self, comm: Handle, colour: c_int) -> io::Result<Handle> {
        let mut part = 0;
        // SAFETY: our own communicator, and a result.
        checked(unsafe { (self.mpi.comm_split)(comm, colour, 0, &mut part) })?;
        Ok(part)
    }

    /// A key for attributes of communicators, which duplicates do not inherit.
    pub(crate) fn comm_key(&self, delete: DeleteAttribute) -> io::Result<c_int> {
        let mut key = 0;
        // SAFETY: the callbacks have the standard's signatures.
        checked(unsafe { (self.mpi.comm_create_keyval)(never_copy, delete, &mut key, 0) })?;
        Ok(key)
    }

    pub(crate) fn abort(&self, status: c_int) -> ! {
        // SAFETY: MPI is running.
        unsafe { (self.mpi.abort)(self.world, status) };
        std::process::exit(status)
    }

    /// Reports an error as the host would, which by default ends the job.
    pub(crate) fn raise(&self, comm: Handle, code: c_int) -> c_int {
        // SAFETY: `comm` is the program's.
        unsafe { (self.mpi.call_errhandler)(comm, code) };
        code
    }
}
