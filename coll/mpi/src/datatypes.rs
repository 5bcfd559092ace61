//! What the host's datatypes and operations mean, and packing data by them.

use std::ffi::c_int;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use prun_coll::{Datatype, Op};

use crate::host::{Abi, Constant, Handle, Host, SUCCESS, checked, never_copy};
use crate::rules::Why;

/// Slots of the table of predefined handles; a power of two, and mostly empty.
const SLOTS: usize = 1024;
/// The most bytes that are given to the host under one count.
const PIECE: usize = 1 << 30;
/// A derived type is tried for being plain bytes in calls of this size, if it is no larger than
/// that.
const WORTH_TRYING: usize = 2 << 10;
const LARGEST_TRIED: usize = 16 << 20;
/// Packing by message uses the tags below this one. That is more than any program has threads.
pub(crate) const PACKING_TAGS: u32 = 1 << 14;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Signed,
    Unsigned,
    Float,
    Complex,
    /// Compilers differ in the bits of true, so these are combined bitwise, which keeps them.
    Logical,
    Byte,
    IntAndIndex,
    FloatAndIndex,
    /// Only moved.
    Plain,
}
use Class::*;

/// Predefined types without gaps. MPICH's handles hold their size, so a Fortran type of an unusual
/// size is not found here, and counts as derived. In the standard ABI so does every Fortran type:
/// there a library learns their sizes from its Fortran bindings, perhaps only after `MPI_Init`.
const TYPES: &[(Constant, Class)] = &[
    (Constant("char", 0x4c00_0101, 0x243), Plain),
    (Constant("wchar", 0x4c00_040e, 0x23c), Plain),
    (Constant("character", 0x4c00_011a, 0), Plain),
    (Constant("packed", 0x4c00_010f, 0x207), Plain),
    (Constant("long_double", 0x4c00_100c, 0x220), Plain),
    (Constant("byte", 0x4c00_010d, 0x247), Byte),
    (Constant("signed_char", 0x4c00_0118, 0x244), Signed),
    (Constant("short", 0x4c00_0203, 0x208), Signed),
    (Constant("int", 0x4c00_0405, 0x209), Signed),
    (Constant("long", 0x4c00_0807, 0x20a), Signed),
    (Constant("long_long_int", 0x4c00_0809, 0x20b), Signed),
    (Constant("int8_t", 0x4c00_0137, 0x240), Signed),
    (Constant("int16_t", 0x4c00_0238, 0x248), Signed),
    (Constant("int32_t", 0x4c00_0439, 0x250), Signed),
    (Constant("int64_t", 0x4c00_083a, 0x258), Signed),
    (Constant("aint", 0x4c00_0843, 0x201), Signed),
    (Constant("offset", 0x4c00_0844, 0x203), Signed),
    (Constant("count", 0x4c00_0845, 0x202), Signed),
    (Constant("integer", 0x4c00_041b, 0), Signed),
    (Constant("integer1", 0x4c00_012d, 0), Signed),
    (Constant("integer2", 0x4c00_022f, 0), Signed),
    (Constant("integer4", 0x4c00_0430, 0), Signed),
    (Constant("integer8", 0x4c00_0831, 0), Signed),
    (Constant("unsigned_char", 0x4c00_0102, 0x245), Unsigned),
    (Constant("unsigned_short", 0x4c00_0204, 0x20c), Unsigned),
    (Constant("unsigned", 0x4c00_0406, 0x20d), Unsigned),
    (Constant("unsigned_long", 0x4c00_0808, 0x20e), Unsigned),
    (Constant("unsigned_long_long", 0x4c00_0819, 0x20f), Unsigned),
    (Constant("uint8_t", 0x4c00_013b, 0x241), Unsigned),
    (Constant("uint16_t", 0x4c00_023c, 0x249), Unsigned),
    (Constant("uint32_t", 0x4c00_043d, 0x251), Unsigned),
    (Constant("uint64_t", 0x4c00_083e, 0x259), Unsigned),
    (Constant("float", 0x4c00_040a, 0x210), Float),
    (Constant("double", 0x4c00_080b, 0x214), Float),
    (Constant("real", 0x4c00_041c, 0), Float),
    (Constant("dblprec", 0x4c00_081f, 0), Float),
    (Constant("real4", 0x4c00_0427, 0), Float),
    (Constant("real8", 0x4c00_0829, 0), Float),
    (Constant("c_float_complex", 0x4c00_0840, 0x212), Complex),
    (Constant("c_double_complex", 0x4c00_1041, 0x216), Complex),
    (Constant("cxx_cplex", 0x4c00_0834, 0x213), Complex),
    (Constant("cxx_dblcplex", 0x4c00_1035, 0x217), Complex),
    (Constant("cplex", 0x4c00_081e, 0), Complex),
    (Constant("dblcplex", 0x4c00_1022, 0), Complex),
    (Constant("complex8", 0x4c00_0828, 0), Complex),
    (Constant("complex16", 0x4c00_102a, 0), Complex),
    (Constant("c_bool", 0x4c00_013f, 0x238), Logical),
    (Constant("cxx_bool", 0x4c00_0133, 0x239), Logical),
    (Constant("logical", 0x4c00_041d, 0), Logical),
    (Constant("2int", 0x4c00_0816, 0x22b), IntAndIndex),
    (Constant("2integer", 0x4c00_0820, 0), IntAndIndex),
    (Constant("float_int", 0x8c00_0000, 0x228), FloatAndIndex),
];

/// The predefined operations.
const OPS: [(Constant, Operation); 12] = [
    (Constant("op_max", 0x5800_0001, 0x23), Operation::Max),
    (Constant("op_min", 0x5800_0002, 0x22), Operation::Min),
    (Constant("op_sum", 0x5800_0003, 0x21), Operation::Sum),
    (Constant("op_prod", 0x5800_0004, 0x24), Operation::Product),
    (
        Constant("op_land", 0x5800_0005, 0x30),
        Operation::LogicalAnd,
    ),
    (Constant("op_band", 0x5800_0006, 0x28), Operation::BitAnd),
    (Constant("op_lor", 0x5800_0007, 0x31), Operation::LogicalOr),
    (Constant("op_bor", 0x5800_0008, 0x29), Operation::BitOr),
    (
        Constant("op_lxor", 0x5800_0009, 0x32),
        Operation::LogicalXor,
    ),
    (Constant("op_bxor", 0x5800_000a, 0x2a), Operation::BitXor),
    (Constant("op_minloc", 0x5800_000b, 0x38), Operation::MinLoc),
    (Constant("op_maxloc", 0x5800_000c, 0x39), Operation::MaxLoc),
];

macro_rules! operations {
    ($($name:ident)*) => {
        /// An [`Op`] that is plain data.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Operation { $($name,)* }

        impl Operation {
            #[inline(always)]
            pub(crate) fn op(self) -> Op {
                match self { $(Self::$name => Op::$name,)* }
            }
        }
    };
}
operations!(Max Min Sum Product LogicalAnd BitAnd LogicalOr BitOr LogicalXor BitXor MinLoc MaxLoc);

/// A reduction in our terms.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub(crate) datatype: Datatype,
    pub(crate) operation: Operation,
}

impl Reduction {
    /// Whether every order of reduction, and so every library, gives the same bits.
    pub(crate) fn is_exact(self) -> bool {
        use Datatype::*;
        !matches!(
            self.datatype,
            F32 | F64 | ComplexF32 | ComplexF64 | IndexedF32
        )
    }
}

#[derive(Clone, Copy)]
#[repr(u8)]
enum Meaning {
    Nothing,
    Type(Class, u8),
    Op(Operation),
}

/// One of the host's datatypes.
#[derive(Clone, Copy)]
pub(crate) struct Type {
    pub(crate) handle: Handle,
    pub(crate) size: usize,
    pub(crate) predefined: bool,
}

impl Type {
    /// For where there is no data, so that the program's handle need not be valid.
    pub(crate) const UNUSED: Self = Self {
        handle: 0,
        size: 0,
        predefined: true,
    };
}

/// What the host's predefined handles mean.
pub(crate) struct Predefined {
    known: [(Handle, Meaning); SLOTS],
    factor: usize,
    handle_bits: usize,
}

/// A static, so that a call that is passed on follows no pointer to it.
static PREDEFINED: OnceLock<Predefined> = OnceLock::new();

pub(crate) struct Datatypes {
    host: &'static Host,
    predefined: &'static Predefined,
    /// The host's, kept at hand.
    pub(crate) handle_bits: usize,
    /// Of the attribute that says whether a derived type is plain bytes.
    key: c_int,
    /// A duplicate of `MPI_COMM_SELF`, and the tags that its messages have had.
    pub(crate) alone: Handle,
    tags: AtomicU32,
}

#[inline(always)]
fn slot(handle: Handle, factor: usize) -> usize {
    handle.wrapping_mul(factor) >> (usize::BITS - SLOTS.ilog2())
}

/// A factor with which no two handles share a slot, so that one look settles a question.
fn separate(entries: &[(Handle, Meaning)]) -> Option<usize> {
    let mut factors = (1..10_000u32).map(|power| 0x9e37_79b9_7f4a_7c15usize.wrapping_pow(power));
    factors.find(|&factor| {
        let mut owners = [0; SLOTS];
        entries.iter().all(|&(handle, _)| {
            let earlier = std::mem::replace(&mut owners[slot(handle, factor)], handle);
            earlier == 0 || earlier == handle
        })
    })
}

impl Predefined {
    fn of(host: &Host) -> io::Result<Self> {
        let mut known = [(0, Meaning::Nothing); SLOTS];
        let types = TYPES.iter().filter_map(|&(constant, class)| {
            let (handle, mut size) = (host.predefined(constant)?, 8);
            match host.abi {
                // Asking about a type that its build lacks would end the program. C's types have
                // the same sizes in the standard ABI as in MPICH's.
                Abi::Mpich | Abi::Standard if class != FloatAndIndex => {
                    size = i64::from(constant.1 >> 8 & 0xff)
                }
                // SAFETY: a predefined type.
                _ => checked(unsafe { (host.mpi.type_size)(handle, &mut size) }).ok()?,
            }
            (size > 0).then_some((handle, Meaning::Type(class, size as u8)))
        });
        let ops = OPS.into_iter().filter_map(|(constant, operation)| {
            Some((host.predefined(constant)?, Meaning::Op(operation)))
        });
        let entries: Vec<_> = types.chain(ops).collect();
        let factor = separate(&entries).ok_or(io::Error::other("the MPI's handles collide"))?;
        for entry in entries {
            known[slot(entry.0, factor)] = entry;
        }
        Ok(Self {
            known,
            factor,
            handle_bits: host.handle_bits,
        })
    }

    /// `None` until the layer starts.
    #[inline(always)]
    pub(crate) fn get() -> Option<&'static Self> {
        PREDEFINED.get()
    }

    #[inline(always)]
    fn meaning(&self, handle: Handle) -> Meaning {
        let handle = handle & self.handle_bits;
        match self.known[slot(handle, self.factor)] {
            (known, meaning) if known == handle => meaning,
            _ => Meaning::Nothing,
        }
    }

    #[inline(always)]
    pub(crate) fn is_op(&self, handle: Handle) -> bool {
        matches!(self.meaning(handle), Meaning::Op(_))
    }

    #[inline(always)]
    pub(crate) fn size(&self, handle: Handle) -> Option<usize> {
        match self.meaning(handle) {
            Meaning::Type(_, size) => Some(size.into()),
            _ => None,
        }
    }
}

impl Datatypes {
    pub(crate) fn new(host: &'static Host) -> io::Result<Self> {
        extern "C" fn forget(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
            SUCCESS
        }
        let (predefined, mut key) = (Predefined::of(host)?, 0);
        // SAFETY: the callbacks have the standard's signatures.
        checked(unsafe { (host.mpi.type_create_keyval)(never_copy, forget, &mut key, 0) })?;
        Ok(Self {
            host,
            predefined: PREDEFINED.get_or_init(|| predefined),
            handle_bits: host.handle_bits,
            key,
            alone: host.duplicate(host.comm_self)?,
            tags: AtomicU32::new(0),
        })
    }

    /// `None` for what is no datatype.
    #[inline(always)]
    pub(crate) fn get(&self, handle: Handle) -> Option<Type> {
        match self.predefined.meaning(handle) {
            Meaning::Type(_, size) => Some(Type {
                handle,
                size: size.into(),
                predefined: true,
            }),
            _ => self.derived(handle & self.host.handle_bits),
        }
    }

    fn derived(&self, handle: Handle) -> Option<Type> {
        let mut size = 0;
        if handle == 0 || handle == self.host.datatype_null {
            return None;
        }
        // SAFETY: the program has given it as a datatype.
        checked(unsafe { (self.host.mpi.type_size)(handle, &mut size) }).ok()?;
        Some(Type {
            handle,
            size: size.try_into().ok()?,
            predefined: false,
        })
    }

    /// MPI has all ranks give a reduction the same type and operation, so they judge it alike.
    #[inline(always)]
    pub(crate) fn reduction(&self, datatype: Handle, op: Handle) -> Result<Reduction, Why> {
        use {Datatype as D, Operation as O};
        let Meaning::Op(operation) = self.predefined.meaning(op) else {
            return Err(Why::UserOperation);
        };
        let Meaning::Type(class, size) = self.predefined.meaning(datatype) else {
            return Err(Why::Datatype);
        };
        let locates = matches!(operation, O::MinLoc | O::MaxLoc);
        let integer = |all: [Datatype; 4]| all.get(size.ilog2() as usize).copied();
        let bitwise = |operation| {
            let datatype = D::U8;
            Ok(Reduction {
                datatype,
                operation,
            })
        };
        let datatype = match (class, size, operation) {
            (Signed, ..) if !locates => integer([D::I8, D::I16, D::I32, D::I64]),
            (Unsigned, ..) if !locates => integer([D::U8, D::U16, D::U32, D::U64]),
            (Float, 4, O::Sum | O::Product | O::Min | O::Max) => Some(D::F32),
            (Float, 8, O::Sum | O::Product | O::Min | O::Max) => Some(D::F64),
            (Complex, 8, O::Sum | O::Product) => Some(D::ComplexF32),
            (Complex, 16, O::Sum | O::Product) => Some(D::ComplexF64),
            (IntAndIndex, 8, _) if locates => Some(D::IndexedI32),
            (FloatAndIndex, 8, _) if locates => Some(D::IndexedF32),
            (Byte, _, O::BitAnd) | (Logical, _, O::LogicalAnd) => return bitwise(O::BitAnd),
            (Byte, _, O::BitOr) | (Logical, _, O::LogicalOr) => return bitwise(O::BitOr),
            (Byte, _, O::BitXor) | (Logical, _, O::LogicalXor) => return bitwise(O::BitXor),
            _ => None,
        };
        Ok(Reduction {
            datatype: datatype.ok_or(Why::Datatype)?,
            operation,
        })
    }

    /// A type like a derived one, which stays valid if the program frees that. The caller frees it.
    pub(crate) fn copy(&self, datatype: Type) -> io::Result<Type> {
        let mut handle = 0;
        // SAFETY: a datatype, and a result. `MPI_Type_dup` would run the program's callbacks.
        unsafe {
            checked((self.host.mpi.type_contiguous)(
                1,
                datatype.handle,
                &mut handle,
            ))?;
            checked((self.host.mpi.type_commit)(&mut handle))?;
        }
        Ok(Type { handle, ..datatype })
    }

    /// The distance from one element to the next.
    pub(crate) fn extent(&self, datatype: Type) -> isize {
        let mut extent = datatype.size as isize;
        if !datatype.predefined {
            // SAFETY: a datatype, and two results.
            unsafe { (self.host.mpi.type_get_extent)(datatype.handle, &mut 0, &mut extent) };
        }
        extent
    }

    /// Whether the elements are known to lie in memory just as they are packed, in a call of
    /// `bytes`.
    #[inline(always)]
    pub(crate) fn is_plain(&self, datatype: Type, bytes: usize) -> bool {
        datatype.predefined || bytes >= WORTH_TRYING && self.is_found_plain(datatype)
    }

    fn is_found_plain(&self, datatype: Type) -> bool {
        let (mpi, Type { handle, size, .. }) = (&self.host.mpi, datatype);
        let (mut start, mut span, mut plain, mut known) = (0, 0, 0, 0);
        // SAFETY: a datatype, our key, and results.
        unsafe {
            (mpi.type_get_true_extent)(handle, &mut start, &mut span);
            let solid = start == 0 && [span, self.extent(datatype)] == [size as isize; 2];
            if !solid || size > LARGEST_TRIED {
                return false;
            }
            (mpi.type_get_attr)(handle, self.key, &mut plain, &mut known);
            if known == 0 {
                plain = self.keeps_order(datatype).into();
                (mpi.type_set_attr)(handle, self.key, plain);
            }
        }
        plain != 0
    }

    /// A type without gaps may still visit its bytes in another order. This packs each byte's own
    /// offset, eight bits at a time, and so needs to know nothing of how the type was made.
    fn keeps_order(&self, datatype: Type) -> bool {
        let size = datatype.size;
        let mut shifts = (0..usize::BITS - size.leading_zeros()).step_by(8);
        shifts.all(|shift| {
            let mut probe: Vec<u8> = (0..size).map(|offset| (offset >> shift) as u8).collect();
            let mut packed = vec![0; size];
            // SAFETY: one element covers just the probe.
            let done =
                unsafe { self.convert(datatype, 1, probe.as_mut_ptr(), packed.as_mut_ptr(), true) };
            done.is_ok() && packed == probe
        })
    }

    /// Packs `count` elements at `data`, or unpacks them.
    ///
    /// # Safety
    /// `data` is valid for those elements, and `packed` for their bytes.
    pub(crate) unsafe fn convert(
        &self,
        datatype: Type,
        count: usize,
        data: *mut u8,
        packed: *mut u8,
        packs: bool,
    ) -> io::Result<()> {
        let (mpi, Type { handle, size, .. }) = (&self.host.mpi, datatype);
        let most = (PIECE / size.max(1)).max(1);
        let extent = if count > most {
            self.extent(datatype)
        } else {
            0
        };
        for first in (0..count).step_by(most).filter(|_| size > 0) {
            let (data, packed) = (
                data.wrapping_offset(first as isize * extent),
                packed.wrapping_add(first * size),
            );
            let count = most.min(count - first);
            let (bytes, count, mut at) = (count * size, count as c_int, 0);
            // SAFETY: the caller's promise covers this piece.
            unsafe {
                // MPICH's packing refuses `MPI_BOTTOM`.
                if bytes > PIECE || data.is_null() {
                    self.by_message((data, count, handle), packed, bytes, packs)?;
                    continue;
                }
                checked(match packs {
                    true => {
                        (mpi.pack)(data, count, handle, packed, bytes as _, &mut at, self.alone)
                    }
                    false => {
                        (mpi.unpack)(packed, bytes as _, &mut at, data, count, handle, self.alone)
                    }
                })?;
            }
            if at as usize != bytes {
                return Err(io::Error::other("the MPI packs in a form of its own"));
            }
        }
        Ok(())
    }

    /// As `convert`, through a message to this process itself.
    unsafe fn by_message(
        &self,
        data: (*mut u8, c_int, Handle),
        packed: *mut u8,
        bytes: usize,
        packs: bool,
    ) -> io::Result<()> {
        let offsets: Vec<isize> = (0..bytes as isize).step_by(PIECE).collect();
        let length = |&offset: &isize| PIECE.min(bytes - offset as usize) as c_int;
        let lengths: Vec<c_int> = offsets.iter().map(length).collect();
        let tag = (self.tags.fetch_add(1, Relaxed) % PACKING_TAGS) as c_int;
        let (mpi, pieces, mut run) = (&self.host.mpi, offsets.len() as c_int, 0);
        // SAFETY: the caller's promise, and `run` covers just the packed bytes.
        unsafe {
            let (lengths, offsets, byte) = (lengths.as_ptr(), offsets.as_ptr(), self.host.byte);
            checked((mpi.type_create_hindexed)(
                pieces, lengths, offsets, byte, &mut run,
            ))?;
            checked((mpi.type_commit)(&mut run))?;
            let packed = (packed, 1, run);
            let (from, to) = if packs {
                (data, packed)
            } else {
                (packed, data)
            };
            let (comm, status) = (self.alone, &mut [0; 4]);
            let code = (mpi.sendrecv)(
                from.0, from.1, from.2, 0, tag, to.0, to.1, to.2, 0, tag, comm, status,
            );
            (mpi.type_free)(&mut run);
            checked(code)
        }
    }
}
