//! The Ethernet, VLAN, IP and UDP headers that AF_XDP leaves to bruit. A datagram that is accepted
//! comes out the same when it is framed and read again.
#![no_main]

#[path = "../../../src/io/xdp/frame.rs"]
mod frame;

// All that the file takes from its neighbours.
mod netlink {
    pub type Mac = [u8; 6];
}
mod routes {
    pub fn bits(ip: std::net::IpAddr) -> u128 {
        let std::net::IpAddr::V6(ip) = ip else { unreachable!("both ends are of one family") };
        ip.to_bits()
    }
}

use frame::{Datagram, Path, parse};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(Datagram { from, to, payload }) = parse(data) else { return };
    let payload = &data[payload];
    for vlan in [None, Some(7)] {
        let mut framed = vec![0; data.len() + frame::LINK_HEADER_BYTES];
        let len = Path { macs: [[2; 6]; 2], vlan, from, to }.write(payload, &mut framed);
        let again = parse(&framed[..len]).expect("what was framed is accepted");
        assert_eq!((again.from, again.to, &framed[again.payload]), (from, to, payload));
    }
});
