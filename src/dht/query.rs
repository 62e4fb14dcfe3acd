//! The queries that this node sends.

use super::bencode::Writer;
use super::identity::CHALLENGE_LEN;
use super::krpc::{Kind, write_end};
use super::{Id, Item};

/// Tokens are echoed, so this bounds the size of a query. Real ones have up to 20 bytes.
pub(crate) const MAX_TOKEN_LEN: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Query<'a> {
    Ping { challenge: Option<&'a [u8; CHALLENGE_LEN]> },
    FindNode { target: Id, both_families: bool },
    GetPeers { info_hash: Id },
    Announce { info_hash: Id, port: u16, implied_port: bool, token: &'a [u8] },
    Get { target: Id },
    Put { item: &'a Item, cas: Option<i64>, token: &'a [u8] },
    Sample { target: Id },
}

/// What every query says of its sender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sender<'a> {
    pub id: Id,
    pub long_id: Option<&'a [u8; 32]>,
    pub read_only: bool,
}

impl Query<'_> {
    /// Whether every node knows the method. Some meet the others with silence.
    pub(super) fn is_basic(&self) -> bool {
        !matches!(self, Self::Get { .. } | Self::Put { .. } | Self::Sample { .. })
    }

    /// Writes the datagram into a buffer of [`MAX_DATAGRAM`](super::krpc::MAX_DATAGRAM) bytes, and
    /// returns its length.
    pub fn write(&self, sender: Sender<'_>, transaction: [u8; 4], buffer: &mut [u8]) -> usize {
        let mut writer = Writer::new(buffer);
        writer.raw(b"d1:ad");
        match self {
            Self::Put { cas: Some(cas), .. } => writer.raw(b"3:cas").integer(*cas),
            Self::Ping { challenge: Some(bytes) } => writer.raw(b"9:challenge").string(*bytes),
            _ => &mut writer,
        };
        writer.raw(b"2:id").string(&sender.id.0);
        // A full item leaves no room for it.
        if let Some(long_id) = sender.long_id.filter(|_| !matches!(self, Self::Put { .. })) {
            writer.raw(b"3:id2").string(long_id);
        }
        let method = self.write_arguments(&mut writer);
        writer.raw(b"e1:q").string(method.as_bytes());
        if sender.read_only {
            writer.raw(b"2:roi1e");
        }
        write_end(&mut writer, &transaction, Kind::Query);
        writer.len()
    }

    /// Writes the arguments that sort after `id2`, and returns the method's name.
    fn write_arguments(&self, writer: &mut Writer<'_>) -> &'static str {
        match *self {
            Self::Ping { .. } => "ping",
            Self::FindNode { target, both_families } => {
                writer.raw(b"6:target").string(&target.0);
                if both_families {
                    writer.raw(b"4:wantl2:n42:n6e");
                }
                "find_node"
            }
            Self::GetPeers { info_hash } => {
                writer.raw(b"9:info_hash").string(&info_hash.0);
                "get_peers"
            }
            Self::Announce { info_hash, port, implied_port, token } => {
                if implied_port {
                    writer.raw(b"12:implied_porti1e");
                }
                writer.raw(b"9:info_hash").string(&info_hash.0);
                writer.raw(b"4:port").integer(port.into()).raw(b"5:token").string(token);
                "announce_peer"
            }
            Self::Get { target } => {
                writer.raw(b"6:target").string(&target.0);
                "get"
            }
            Self::Put { item, token, .. } => {
                // Some clients demand `seq` even of an immutable item, and others `target`.
                match item.signed() {
                    Some(signed) => {
                        writer.raw(b"1:k").string(&signed.key);
                        if !signed.salt.is_empty() {
                            writer.raw(b"4:salt").string(&signed.salt);
                        }
                        writer.raw(b"3:seq").integer(signed.seq);
                        writer.raw(b"3:sig").string(&signed.signature)
                    }
                    None => writer.raw(b"3:seqi0e"),
                };
                writer.raw(b"6:target").string(&item.target().0).raw(b"5:token").string(token);
                writer.raw(b"1:v").raw(item.encoded());
                "put"
            }
            Self::Sample { target } => {
                writer.raw(b"6:target").string(&target.0);
                "sample_infohashes"
            }
        }
    }
}
