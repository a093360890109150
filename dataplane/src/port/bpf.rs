//! Our two BPF programs: one sends an interface's frames to its AF_XDP sockets, and one keeps them
//! from the kernel once a packet socket has its copy.
//!
//! They are a few instructions, written out here so that building needs no BPF compiler. Each is
//! attached by a link, so the kernel detaches it when the process ends, however it ends.
#![expect(unsafe_code, reason = "neither libc nor rustix wraps bpf()")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::{advise, context};

// From linux/bpf.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const PROG_TYPE_SCHED_CLS: u32 = 3;
const ATTACH_XDP: u32 = 37;
const ATTACH_TCX_INGRESS: u32 = 46;
const XDP_GENERIC: u32 = 1 << 1;
const XDP_NATIVE: u32 = 1 << 2;
const TCX_DROP: i32 = 2;
const FUNC_REDIRECT_MAP: i32 = 51;
const PSEUDO_MAP_FD: u8 = 1;
const XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_PASS: i32 = 2;
/// The offset of `rx_queue_index` in `struct xdp_md`.
const RX_QUEUE_INDEX: i16 = 16;

/// One BPF instruction: the kernel's `struct bpf_insn`.
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

fn instruction(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    let little = cfg!(target_endian = "little");
    let registers = if little { source << 4 | destination } else { destination << 4 | source };
    Instruction { code, registers, offset, immediate }
}

/// The start of `bpf_attr` for [`PROG_LOAD`].
#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    license: u64,
    /// The verifier's log and the kernel version, which are not used.
    unused: [u32; 5],
    flags: u32,
}

/// `bpf_attr` for [`MAP_UPDATE_ELEM`].
#[repr(C)]
struct Update {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// Makes the `bpf` system call, and returns its result.
///
/// # Safety
///
/// `attributes` must be the start of `bpf_attr` for `command`, and any address in it must be valid.
unsafe fn bpf<T>(command: i32, attributes: &T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the contents; the kernel takes the rest as zeros.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Makes a `bpf` system call that creates an object, and returns the object's descriptor.
///
/// # Safety
///
/// As for [`bpf`], and `command` must be one that makes an object.
unsafe fn create<T>(command: i32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: such a command returns a new descriptor, which nothing else owns.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn unmade(what: &str, error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EPERM) => advise(
            context(what, error),
            "that takes root, and before Linux 5.11 also a higher `ulimit -l`",
        ),
        _ => context(what, error),
    }
}

fn load(kind: u32, code: &[Instruction], flags: u32) -> io::Result<OwnedFd> {
    let (instructions, license) = (code.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let load =
        Load { kind, count: code.len() as u32, instructions, license, unused: [0; 5], flags };
    // SAFETY: `code` and the licence outlive the call.
    unsafe { create(PROG_LOAD, &load) }.map_err(|error| unmade("cannot load a BPF program", error))
}

fn link(program: &OwnedFd, index: u32, place: u32, flags: u32) -> io::Result<OwnedFd> {
    let link = [program.as_raw_fd() as u32, index, place, flags];
    // SAFETY: these are the link's program, interface, attach type and flags.
    unsafe { create(LINK_CREATE, &link) }
}

pub(super) struct Redirect {
    link: Option<OwnedFd>,
    program: OwnedFd,
    sockets: OwnedFd,
}

impl Redirect {
    /// Loads the XDP program for an interface with `queues` receive queues. With `fragments`, the program also takes
    /// frames that span several buffers.
    pub(super) fn load(queues: usize, fragments: bool) -> io::Result<Self> {
        let map = [MAP_TYPE_XSKMAP, 4, 4, queues as u32];
        // SAFETY: these are the map's type, key size, value size and number of entries.
        let sockets =
            unsafe { create(MAP_CREATE, &map) }.map_err(|e| unmade("cannot make a BPF map", e))?;
        // return bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);
        let code = [
            instruction(0x61, 2, 1, RX_QUEUE_INDEX, 0),
            instruction(0x18, 1, PSEUDO_MAP_FD, 0, sockets.as_raw_fd()),
            instruction(0x00, 0, 0, 0, 0), // the upper half of the 64-bit load above
            instruction(0xb7, 3, 0, 0, XDP_PASS),
            instruction(0x85, 0, 0, 0, FUNC_REDIRECT_MAP),
            instruction(0x95, 0, 0, 0, 0),
        ];
        let program = load(PROG_TYPE_XDP, &code, if fragments { XDP_HAS_FRAGS } else { 0 })?;
        Ok(Self { link: None, program, sockets })
    }

    /// Redirects the frames of `queue` to `socket`.
    pub(super) fn register(&self, queue: u32, socket: &OwnedFd) -> io::Result<()> {
        let socket = socket.as_raw_fd();
        let (key, value) = (&raw const queue as u64, &raw const socket as u64);
        let map = self.sockets.as_raw_fd() as u32;
        // SAFETY: key and value have the map's four bytes, and outlive the call.
        unsafe { bpf(MAP_UPDATE_ELEM, &Update { map, padding: 0, key, value, flags: 0 }) }
            .map(drop)
            .map_err(|error| context("cannot register the socket", error))
    }

    /// Attaches the program to the interface with this `index`: in native mode, or in generic mode if the driver
    /// refuses or `generic` is set. Returns whether the mode is native.
    pub(super) fn attach(&mut self, index: u32, generic: bool) -> io::Result<bool> {
        let attach = |mode| link(&self.program, index, ATTACH_XDP, mode);
        let native =
            if generic { Err(io::ErrorKind::Unsupported.into()) } else { attach(XDP_NATIVE) };
        let is_native = native.is_ok();
        let is_taken = |e: &io::Error| matches!(e.raw_os_error(), Some(libc::EBUSY | libc::EEXIST));
        let attached = native.or_else(|e| if is_taken(&e) { Err(e) } else { attach(XDP_GENERIC) });
        self.link = Some(attached.map_err(|error| match is_taken(&error) {
            true => io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another XDP program has all its queues; end its owner, or remove it with `ip link`",
            ),
            false => advise(context("cannot attach the XDP program", error), "use af_packet"),
        })?);
        Ok(is_native)
    }
}

/// A guard that makes the kernel drop an interface's frames after packet sockets have seen them.
pub(super) struct Shield {
    _link: OwnedFd,
}

impl Shield {
    /// Attaches the dropping program to the interface with this `index`. This needs root and Linux 6.6.
    pub(super) fn attach(index: u32) -> io::Result<Self> {
        let code = [instruction(0xb7, 0, 0, 0, TCX_DROP), instruction(0x95, 0, 0, 0, 0)];
        let program = load(PROG_TYPE_SCHED_CLS, &code, 0)?;
        Ok(Self { _link: link(&program, index, ATTACH_TCX_INGRESS, 0)? })
    }
}
