//! The XDP program. It takes whole UDP datagrams for the node's own addresses and ports, and passes
//! everything else to the kernel, where the node's ordinary sockets are still bound.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::IntoBytes;

use super::bpf::{self, Assembler, Helper, Instruction, Map, MapKind, Register, Test, Width};
use super::frame::{IPV4, IPV6, UDP, VLAN};
use super::quota::{self, Quota};
use super::routes::bits;
use crate::io::Passes;
use crate::io::buffers::Pages;

const DROP: i32 = 1;
const PASS: i32 = 2;
const REDIRECT: i32 = 4;
const IPV6_FRAGMENT: u8 = 44;
/// Where `struct xdp_md` holds the numbers of the interface and the queue.
const INTERFACE_INDEX: i16 = 12;
const QUEUE_INDEX: i16 = 16;

/// On the program's stack: a copy of the headers, and the key to look up, which is the destination
/// address (IPv4-mapped if need be), the port and the VLAN id, all as they are on the wire.
const HEADERS: i16 = -64;
const KEY: i16 = -88;
const KEY_PORT: i16 = KEY + 16;
const KEY_VLAN: i16 = KEY + 18;
const KEY_BYTES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Fragment,
    Oversized,
    NoSocket,
    Untagged,
    Ipv6,
    Ipv6Fragment,
    LookUp,
    OverQuota,
    Pass,
}

/// The ways that one of the node's datagrams is passed on. Each has a counter, in this order.
const COUNTED: [Label; 3] = [Label::Fragment, Label::Oversized, Label::NoSocket];

pub(super) struct Filter {
    pub program: OwnedFd,
    sockets: Map,
    counters: Pages,
    quotas: Arc<Pages>,
}

impl Filter {
    /// Loads a filter that takes frames of up to `longest` bytes for `endpoints`, each of which is
    /// an address with its VLAN id or zero.
    pub fn load(
        interface: u32,
        endpoints: &[(SocketAddr, u16)],
        queues: u32,
        longest: usize,
        jumbo: bool,
    ) -> io::Result<Self> {
        let wanted = Map::new(MapKind::Hash, KEY_BYTES, 1, endpoints.len())?;
        for (address, vlan) in endpoints {
            let ip = bits(address.ip()).to_be_bytes();
            wanted.insert(
                &[&ip[..], &address.port().to_be_bytes(), &vlan.to_be_bytes()].concat(),
                &[1],
            )?;
        }
        let sockets = Map::new(MapKind::Sockets, 4, 4, queues as usize)?;
        let counters = Map::new(MapKind::Array, 4, 8 * COUNTED.len(), 1)?;
        let quotas = Map::new(MapKind::Array, 4, quota::RECORD_BYTES, queues as usize)?;
        let code = assemble([&wanted, &sockets, &counters, &quotas], interface, longest);
        let program = bpf::load(&code, jumbo)?;
        let counters = Pages::shared(counters.fd.as_fd(), 0, 8 * COUNTED.len())?;
        let quotas = Pages::shared(quotas.fd.as_fd(), 0, quota::RECORD_BYTES * queues as usize)?;
        Ok(Self { program, sockets, counters, quotas: Arc::new(quotas) })
    }

    /// Sends what arrives on `queue` to `socket`, as far as the returned quota allows.
    pub fn connect(&self, queue: u32, socket: &impl AsRawFd) -> io::Result<Quota> {
        self.sockets.insert(queue.as_bytes(), socket.as_raw_fd().as_bytes())?;
        // SAFETY: the map of sockets has taken this queue, and the map of quotas is as long.
        Ok(unsafe { Quota::new(self.quotas.clone(), queue) })
    }

    pub fn passes(&self) -> Passes {
        let [fragment, oversized, no_socket] = std::array::from_fn(|index| {
            // SAFETY: the mapping holds these aligned counters, which the program adds to atomically.
            unsafe { AtomicU64::from_ptr(self.counters.pointer(8 * index).cast()) }
                .load(Ordering::Relaxed)
        });
        Passes { fragment, oversized, no_socket }
    }
}

/// The program copies headers out with a helper, and holds no pointer into the frame. So it needs
/// no CAP_PERFMON, and works on frames that come in pieces.
fn assemble(
    [wanted, sockets, counters, quotas]: [&Map; 4],
    interface: u32,
    longest: usize,
) -> Vec<Instruction> {
    use Register::{
        R0, R1, R2, R3, R4, R6 as Context, R7 as Offset, R8 as Fragmented, R9 as EtherType, Stack,
    };
    use Test::{Above, AnyBitOf, AtLeast, Equal, NotEqual};
    use Width::{U8, U16, U32, U64};

    let on_wire = |value: u16| i32::from(value.to_be());
    let fetch = |code: &mut Assembler<Label>, len: i32| {
        code.copy(R1, Context).copy(R2, Offset).stack_address(R3, HEADERS).set(R4, len);
        code.call(Helper::LoadBytes).jump_if(R0, NotEqual, 0, Label::Pass);
    };
    let to_key = |code: &mut Assembler<Label>, width: Width, from: i16, to: i16| {
        code.load(width, R1, Stack, HEADERS + from).store(width, to, R1);
    };
    let mut assembler = Assembler::new();
    let code = &mut assembler;

    code.copy(Context, R1).set(Offset, 0).set(Fragmented, 0);
    // Without CAP_PERFMON, the verifier does not count what a helper writes as initialised.
    for offset in (KEY..0).step_by(8) {
        code.set(R1, 0).store(U64, offset, R1);
    }
    fetch(code, 18);
    code.set(Offset, 14).load(U16, EtherType, Stack, HEADERS + 12);
    code.jump_if(EtherType, NotEqual, on_wire(VLAN), Label::Untagged);
    code.load(U16, R1, Stack, HEADERS + 14).and(R1, on_wire(0x0fff)).store(U16, KEY_VLAN, R1);
    code.set(Offset, 18).load(U16, EtherType, Stack, HEADERS + 16);

    code.place(Label::Untagged).jump_if(EtherType, Equal, on_wire(IPV6), Label::Ipv6);
    code.jump_if(EtherType, NotEqual, on_wire(IPV4), Label::Pass);
    fetch(code, 24);
    // Version 4 with no options, UDP, and not a later fragment, which has no port.
    code.load(U8, R1, Stack, HEADERS).jump_if(R1, NotEqual, 0x45, Label::Pass);
    code.load(U8, R1, Stack, HEADERS + 9).jump_if(R1, NotEqual, UDP.into(), Label::Pass);
    code.load(U16, Fragmented, Stack, HEADERS + 6);
    code.jump_if(Fragmented, AnyBitOf, on_wire(0x1fff), Label::Pass)
        .and(Fragmented, on_wire(0x2000));
    code.set(R1, 0xffff).store(U16, KEY + 10, R1);
    to_key(code, U32, 16, KEY + 12);
    to_key(code, U16, 22, KEY_PORT);
    code.jump(Label::LookUp);

    code.place(Label::Ipv6);
    fetch(code, 44);
    to_key(code, U64, 24, KEY);
    to_key(code, U64, 32, KEY + 8);
    to_key(code, U16, 42, KEY_PORT);
    code.load(U8, R1, Stack, HEADERS + 6).jump_if(R1, Equal, UDP.into(), Label::LookUp);
    code.jump_if(R1, Equal, IPV6_FRAGMENT.into(), Label::Ipv6Fragment).jump(Label::Pass);

    code.place(Label::Ipv6Fragment);
    fetch(code, 52);
    code.load(U8, R1, Stack, HEADERS + 40).jump_if(R1, NotEqual, UDP.into(), Label::Pass);
    code.load(U16, R1, Stack, HEADERS + 42).jump_if(R1, AnyBitOf, on_wire(0xfff8), Label::Pass);
    to_key(code, U16, 50, KEY_PORT);
    code.set(Fragmented, 1);

    code.place(Label::LookUp).map(R1, wanted).stack_address(R2, KEY).call(Helper::LookUp);
    code.jump_if(R0, Equal, 0, Label::Pass).jump_if(Fragmented, NotEqual, 0, Label::Fragment);
    code.copy(R1, Context).call(Helper::FrameLength).jump_if(
        R0,
        Above,
        longest as i32,
        Label::Oversized,
    );
    // `netvsc` runs the program on its virtual function too, whose frames the socket would refuse.
    code.load(U32, R1, Context, INTERFACE_INDEX);
    code.jump_if(R1, NotEqual, interface as i32, Label::NoSocket);
    code.map(R1, sockets).load(U32, R2, Context, QUEUE_INDEX).set(R3, PASS).call(Helper::Redirect);
    code.jump_if(R0, Equal, PASS, Label::NoSocket);

    // The redirection takes effect only if the program returns it.
    code.load(U32, R1, Context, QUEUE_INDEX).store(U32, KEY, R1);
    code.map(R1, quotas).stack_address(R2, KEY).call(Helper::LookUp);
    code.jump_if(R0, Equal, 0, Label::NoSocket).set(R3, 1);
    code.load(U64, R1, R0, quota::TAKEN).load(U64, R2, R0, quota::LIMIT);
    code.compare(R1, AtLeast, R2, Label::OverQuota);
    code.atomic_add(R0, quota::TAKEN, R3).set(R0, REDIRECT).exit();
    code.place(Label::OverQuota).atomic_add(R0, quota::DROPPED, R3).set(R0, DROP).exit();

    for (label, offset) in COUNTED.into_iter().zip((0..).step_by(8)) {
        code.place(label)
            .map_value(R1, counters)
            .set(R2, 1)
            .atomic_add(R1, offset, R2)
            .jump(Label::Pass);
    }
    code.place(Label::Pass).set(R0, PASS).exit();
    assembler.finish()
}
