//! The little of `bpf(2)` and of the instruction set that the filter needs.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use zerocopy::{Immutable, IntoBytes};

const CREATE_MAP: u32 = 0;
const UPDATE_ELEMENT: u32 = 2;
const LOAD_PROGRAM: u32 = 5;
const CREATE_LINK: u32 = 28;
const XDP_PROGRAM: u32 = 6;
const XDP_ATTACHMENT: u32 = 37;
const MAPPABLE: u32 = 1 << 10;
const GENERIC_MODE: u32 = 1 << 1;
const HANDLES_FRAGMENTS: u32 = 1 << 5;

/// # Safety
/// `attributes` must be the start of `union bpf_attr` for `command`, with valid pointers.
unsafe fn bpf<T: IntoBytes + Immutable>(command: u32, attributes: &T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the attributes, and these commands only read them.
    let status = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    Ok(nix::errno::Errno::result(status)? as i32)
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn create<T: IntoBytes + Immutable>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promises are the ones that these need.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MapKind {
    Hash = 1,
    /// It can be mapped into memory.
    Array = 2,
    Sockets = 17,
}

pub(super) struct Map {
    pub fd: OwnedFd,
    sizes: (usize, usize),
}

impl Map {
    pub fn new(
        kind: MapKind,
        key_size: usize,
        value_size: usize,
        entries: usize,
    ) -> io::Result<Self> {
        let flags = if kind == MapKind::Array { MAPPABLE } else { 0 };
        let attributes = [kind as u32, key_size as u32, value_size as u32, entries as u32, flags];
        // SAFETY: these attributes hold no pointers.
        Ok(Self { fd: unsafe { create(CREATE_MAP, &attributes) }?, sizes: (key_size, value_size) })
    }

    pub fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), self.sizes);
        let fd = [self.fd.as_raw_fd() as u32, 0];
        let attributes: [u64; 4] =
            [zerocopy::transmute!(fd), key.as_ptr() as u64, value.as_ptr() as u64, 0];
        // SAFETY: the key and value are as long as the map's, and outlive the call.
        unsafe { bpf(UPDATE_ELEMENT, &attributes) }.map(drop)
    }
}

/// Loads an XDP program. One for a jumbo MTU must declare that it copes with frames in pieces.
pub(super) fn load(program: &[Instruction], jumbo: bool) -> io::Result<OwnedFd> {
    #[derive(IntoBytes, Immutable)]
    #[repr(C)]
    struct Attributes {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
        log_and_version: [u32; 5],
        flags: u32,
        name: [u8; 16],
    }
    let attributes = Attributes {
        kind: XDP_PROGRAM,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"MIT".as_ptr() as u64,
        log_and_version: [0; 5],
        flags: if jumbo { HANDLES_FRAGMENTS } else { 0 },
        name: *b"bruit\0\0\0\0\0\0\0\0\0\0\0",
    };
    // SAFETY: the instructions and the licence outlive the call.
    unsafe { create(LOAD_PROGRAM, &attributes) }
}

/// Runs `program` on an interface for as long as the returned link is open. It runs in the driver
/// if that has XDP, unless `generic` puts it in the network stack.
pub(super) fn attach(program: &OwnedFd, interface: u32, generic: bool) -> io::Result<OwnedFd> {
    let flags = if generic { GENERIC_MODE } else { 0 };
    // SAFETY: these attributes hold no pointers.
    unsafe { create(CREATE_LINK, &[program.as_raw_fd() as u32, interface, XDP_ATTACHMENT, flags]) }
}

/// `struct bpf_insn`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// R0 holds results, R1 to R4 arguments, R6 to R9 survive calls, and `Stack` is the frame pointer.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R6 = 6,
    R7,
    R8,
    R9,
    Stack,
}

#[derive(Clone, Copy)]
pub(super) enum Width {
    U8 = 0x10,
    U16 = 0x08,
    U32 = 0x00,
    U64 = 0x18,
}

#[derive(Clone, Copy)]
pub(super) enum Test {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    AnyBitOf = 0x40,
    NotEqual = 0x50,
}

#[derive(Clone, Copy)]
pub(super) enum Helper {
    LookUp = 1,
    Redirect = 51,
    FrameLength = 188,
    LoadBytes = 189,
}

/// Builds a program whose jumps name their targets with an `L`.
pub(super) struct Assembler<L> {
    code: Vec<Instruction>,
    jumps: Vec<(usize, L)>,
}

impl<L: PartialEq> Assembler<L> {
    pub fn new() -> Self {
        Self { code: Vec::new(), jumps: Vec::new() }
    }

    fn emit(&mut self, code: u8, to: Register, from: u8, offset: i16, immediate: i32) -> &mut Self {
        let to = to as u8;
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.code.push(Instruction { code, registers, offset, immediate });
        self
    }

    pub fn set(&mut self, to: Register, value: i32) -> &mut Self {
        self.emit(0xb7, to, 0, 0, value)
    }

    pub fn copy(&mut self, to: Register, from: Register) -> &mut Self {
        self.emit(0xbf, to, from as u8, 0, 0)
    }

    pub fn and(&mut self, to: Register, mask: i32) -> &mut Self {
        self.emit(0x57, to, 0, 0, mask)
    }

    pub fn stack_address(&mut self, to: Register, offset: i16) -> &mut Self {
        self.copy(to, Register::Stack).emit(0x07, to, 0, 0, offset.into())
    }

    pub fn load(&mut self, width: Width, to: Register, base: Register, offset: i16) -> &mut Self {
        self.emit(0x61 | width as u8, to, base as u8, offset, 0)
    }

    pub fn store(&mut self, width: Width, offset: i16, from: Register) -> &mut Self {
        self.emit(0x63 | width as u8, Register::Stack, from as u8, offset, 0)
    }

    pub fn atomic_add(&mut self, base: Register, offset: i16, from: Register) -> &mut Self {
        self.emit(0xdb, base, from as u8, offset, 0)
    }

    pub fn map(&mut self, to: Register, map: &Map) -> &mut Self {
        self.emit(0x18, to, 1, 0, map.fd.as_raw_fd()).emit(0, Register::R0, 0, 0, 0)
    }

    /// Loads the address of an array's first value.
    pub fn map_value(&mut self, to: Register, map: &Map) -> &mut Self {
        self.emit(0x18, to, 2, 0, map.fd.as_raw_fd()).emit(0, Register::R0, 0, 0, 0)
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.emit(0x85, Register::R0, 0, 0, helper as i32)
    }

    pub fn exit(&mut self) -> &mut Self {
        self.emit(0x95, Register::R0, 0, 0, 0)
    }

    pub fn jump_if(&mut self, left: Register, test: Test, right: i32, target: L) -> &mut Self {
        self.jumps.push((self.code.len(), target));
        self.emit(0x05 | test as u8, left, 0, 0, right)
    }

    pub fn compare(&mut self, left: Register, test: Test, right: Register, target: L) -> &mut Self {
        self.jumps.push((self.code.len(), target));
        self.emit(0x0d | test as u8, left, right as u8, 0, 0)
    }

    pub fn jump(&mut self, target: L) -> &mut Self {
        self.jumps.push((self.code.len(), target));
        self.emit(0x05, Register::R0, 0, 0, 0)
    }

    /// Makes the jumps to `label` so far land here. Jumps go only forwards.
    pub fn place(&mut self, label: L) -> &mut Self {
        let here = self.code.len();
        for (at, _) in self.jumps.extract_if(.., |(_, target)| *target == label) {
            self.code[at].offset = (here - at - 1) as i16;
        }
        self
    }

    pub fn finish(self) -> Vec<Instruction> {
        assert!(self.jumps.is_empty(), "a jump has no target");
        self.code
    }
}
