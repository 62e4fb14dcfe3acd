//! The packets of the Noise handshake: an initiation, a response, and under load a cookie.
//!
//! The pattern is IX with the cluster key mixed in first. The dialler is proven, with its address,
//! by the first sealed packet that it sends.

use std::sync::Arc;

use snow::HandshakeState;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use super::curve::Resolver;
use super::hello::{Hello, Terms};
use super::packet::{BASE_SIZE, Prefix, is_signed, kind, sign};
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{ClusterKey, Grant, Identity, KeyId, NodeId, Role};

const PATTERN: &str = "Noise_IXpsk0_25519_AESGCM_SHA256";

pub type Cookie = [u8; 16];

/// A cluster or gateway key, as the handshake uses it. The two roles share no secret even if an
/// operator gives them the same key.
#[derive(Clone)]
pub struct Credential {
    pub role: Role,
    pub key: KeyId,
    /// What its holder may do, unless it is trusted.
    pub grant: Option<Arc<Grant>>,
    noise: [u8; 32],
    mac: [u8; 32],
}

impl Credential {
    pub fn new(key: &ClusterKey, role: Role) -> Self {
        let (noise, mac) = match role {
            Role::Member => ("bruit 1 member handshake", "bruit 1 member mac"),
            Role::Gateway => ("bruit 1 gateway handshake", "bruit 1 gateway mac"),
        };
        Self { role, key: key.id(), grant: None, noise: key.derive(noise), mac: key.derive(mac) }
    }

    pub fn of_grant(key: &ClusterKey, grant: &Arc<Grant>) -> Self {
        Self { grant: Some(grant.clone()), ..Self::new(key, Role::Gateway) }
    }

    fn noise(
        &self,
        identity: &Identity,
        prefix: Prefix,
        is_dialler: bool,
    ) -> Option<HandshakeState> {
        let builder = snow::Builder::with_resolver(PATTERN.parse().ok()?, Box::new(Resolver))
            .local_private_key(identity.secret())
            .and_then(|builder| builder.psk(0, &self.noise))
            .and_then(|builder| builder.prologue(prefix.as_bytes()))
            .ok()?;
        if is_dialler { builder.build_initiator() } else { builder.build_responder() }.ok()
    }
}

/// What a finished handshake yields.
pub struct Session {
    pub peer: NodeId,
    pub hello: Hello,
    /// Names the link at the peer. Zero when the peer refused it.
    pub token: u32,
    pub terms: Terms,
    pub sending: Zeroizing<[u8; 32]>,
    pub receiving: Zeroizing<[u8; 32]>,
}

impl Session {
    fn new(noise: &mut HandshakeState, ours: &Hello, hello: Hello, token: u32) -> Option<Self> {
        let peer = NodeId::of_public_key(noise.get_remote_static()?);
        let (first, second) = noise.dangerously_get_raw_split();
        let (first, second) = (Zeroizing::new(first), Zeroizing::new(second));
        let (sending, receiving) =
            if noise.is_initiator() { (first, second) } else { (second, first) };
        let terms = ours.agree(&hello);
        Some(Self { peer, hello, token, terms, sending, receiving })
    }
}

fn write(noise: &mut HandshakeState, payload: &[u8]) -> Option<Vec<u8>> {
    let mut message = vec![0; BASE_SIZE];
    let len = noise.write_message(payload, &mut message).ok()?;
    message.truncate(len);
    Some(message)
}

fn read(noise: &mut HandshakeState, message: &[u8]) -> Option<Vec<u8>> {
    let mut payload = vec![0; BASE_SIZE];
    let len = noise.read_message(message, &mut payload).ok()?;
    payload.truncate(len);
    Some(payload)
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct InitiationHeader {
    prefix: Prefix,
    is_gateway: u8,
    key: [u8; 8],
    cookie: Cookie,
    message_len: U16,
}

/// The dialler's side.
pub struct Initiator {
    pub credential: Credential,
    noise: HandshakeState,
    header: InitiationHeader,
    message: Vec<u8>,
}

impl Initiator {
    pub fn new(
        credential: Credential,
        identity: &Identity,
        hello: &Hello,
        prefix: Prefix,
    ) -> Option<Self> {
        let mut noise = credential.noise(identity, prefix, true)?;
        let mut payload = Vec::new();
        hello.write(&mut payload);
        let message = write(&mut noise, &payload)?;
        let header = InitiationHeader {
            prefix,
            is_gateway: (credential.role == Role::Gateway).into(),
            key: credential.key.0,
            cookie: Cookie::default(),
            message_len: (message.len() as u16).into(),
        };
        Some(Self { credential, noise, header, message })
    }

    /// The initiation. It is padded so that no answer is ever larger.
    pub fn packet(&self) -> Vec<u8> {
        sign(&self.credential.mac, [self.header.as_bytes(), &self.message].concat(), BASE_SIZE)
    }

    /// Whether `packet` held a new, authentic cookie, with which to try again.
    pub fn take_cookie(&mut self, packet: &[u8]) -> bool {
        let cookie = packet.get(size_of::<Prefix>()..).and_then(|rest| Reader(rest).array());
        let cookie = cookie.filter(|_| is_signed(&self.credential.mac, packet));
        cookie.is_some_and(|cookie| std::mem::replace(&mut self.header.cookie, cookie) != cookie)
    }

    /// Reads a response. A forged one changes nothing, and costs no curve maths.
    pub fn finish(&mut self, ours: &Hello, packet: &[u8]) -> Option<Session> {
        let signed =
            packet.get(size_of::<Prefix>()..).filter(|_| is_signed(&self.credential.mac, packet));
        let payload = read(&mut self.noise, Reader(signed?).bytes()?)?;
        let mut reader = Reader(&payload);
        let (token, hello) = (reader.u32()?, Hello::read(&mut reader)?);
        Session::new(&mut self.noise, ours, hello, token)
    }
}

/// An initiation, as the node that was dialled sees it.
pub struct Initiation<'a> {
    packet: &'a [u8],
    header: &'a InitiationHeader,
    message: &'a [u8],
}

impl<'a> Initiation<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (header, rest) = InitiationHeader::ref_from_prefix(packet).ok()?;
        let message = rest.get(..header.message_len.get().into())?;
        (packet.len() == BASE_SIZE).then_some(Self { packet, header, message })
    }

    pub fn is_from_holder_of(&self, credential: &Credential) -> bool {
        let role = if self.header.is_gateway == 0 { Role::Member } else { Role::Gateway };
        (credential.key.0, credential.role) == (self.header.key, role)
            && is_signed(&credential.mac, self.packet)
    }

    pub fn cookie(&self) -> &Cookie {
        &self.header.cookie
    }

    /// Tells this initiation from every other, and not from its own repeats.
    pub fn fingerprint(&self) -> blake3::Hash {
        blake3::hash(self.message)
    }

    fn reply(&self, kind: u8) -> Vec<u8> {
        Prefix { kind, ..self.header.prefix }.as_bytes().to_vec()
    }

    pub fn demand_cookie(&self, credential: &Credential, cookie: &Cookie) -> Vec<u8> {
        let mut packet = self.reply(kind::COOKIE);
        packet.put(cookie);
        sign(&credential.mac, packet, 0)
    }

    /// Decrypts the initiation, to learn who sent it.
    pub fn read(&self, credential: &Credential, identity: &Identity) -> Option<Dialler> {
        let mut noise = credential.noise(identity, self.header.prefix, false)?;
        let hello = Hello::read(&mut Reader(&read(&mut noise, self.message)?))?;
        Some(Dialler { id: NodeId::of_public_key(noise.get_remote_static()?), hello, noise })
    }

    /// Answers with this node's hello, and the link's token, or zero to refuse it.
    pub fn respond(
        &self,
        dialler: Dialler,
        credential: &Credential,
        hello: &Hello,
        token: u32,
    ) -> Option<(Session, Vec<u8>)> {
        let Dialler { hello: theirs, mut noise, .. } = dialler;
        let mut payload = token.to_le_bytes().to_vec();
        hello.write(&mut payload);
        let mut packet = self.reply(kind::RESPONSE);
        packet.put_bytes(&write(&mut noise, &payload)?);
        let session = Session::new(&mut noise, hello, theirs, self.header.prefix.token.get())?;
        Some((session, sign(&credential.mac, packet, 0)))
    }
}

/// The sender of an initiation that has been read and not yet answered.
pub struct Dialler {
    pub id: NodeId,
    pub hello: Hello,
    noise: HandshakeState,
}
