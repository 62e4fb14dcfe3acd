//! The fields that control messages are made of.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::identity::NodeId;

/// Reads fields from the front of a slice. Every method returns `None` when it is cut short.
#[derive(Clone, Debug)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// LEB128 of at most 56 bits, so that sums of a few such numbers cannot overflow.
    #[inline]
    pub fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..56).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn millis(&mut self) -> Option<Duration> {
        self.varint().map(Duration::from_millis)
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = usize::try_from(self.varint()?).ok()?;
        self.0.split_off(..len)
    }

    /// Text of visible ASCII only, which is safe in any log line or protocol line.
    pub fn name(&mut self) -> Option<String> {
        let bytes = self.bytes().filter(|bytes| bytes.iter().all(u8::is_ascii_graphic))?;
        String::from_utf8(bytes.to_vec()).ok()
    }

    pub fn node_id(&mut self) -> Option<NodeId> {
        self.array().map(NodeId)
    }

    pub fn address(&mut self) -> Option<SocketAddr> {
        let ip = match self.u8()? {
            4 => IpAddr::from(self.array::<4>()?),
            6 => IpAddr::from(self.array::<16>()?),
            _ => return None,
        };
        Some(SocketAddr::new(ip, u16::from_le_bytes(self.array()?)))
    }

    /// A count and that many items. The bytes at hand bound it, since each item takes at least one.
    pub fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        (0..self.u8()?).map(|_| item(self)).collect()
    }
}

/// Appends the fields that [`Reader`] reads.
pub(crate) trait Put {
    fn put(&mut self, bytes: &[u8]);

    #[inline]
    fn put_varint(&mut self, value: u64) {
        let mut rest = value.min((1 << 56) - 1);
        while rest >= 0x80 {
            self.put(&[rest as u8 | 0x80]);
            rest >>= 7;
        }
        self.put(&[rest as u8]);
    }

    fn put_millis(&mut self, span: Duration) {
        self.put_varint(span.as_millis() as u64);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.put(bytes);
    }

    fn put_address(&mut self, address: SocketAddr) {
        match address.ip() {
            IpAddr::V4(ip) => [&[4][..], &ip.octets()].map(|part| self.put(part)),
            IpAddr::V6(ip) => [&[6][..], &ip.octets()].map(|part| self.put(part)),
        };
        self.put(&address.port().to_le_bytes());
    }

    fn put_list<T>(&mut self, items: &[T], mut item: impl FnMut(&mut Self, &T)) {
        let items = &items[..items.len().min(u8::MAX.into())];
        self.put(&[items.len() as u8]);
        items.iter().for_each(|each| item(self, each));
    }
}

impl Put for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}
