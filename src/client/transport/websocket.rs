//! WebSocket framing (RFC 6455, section 5) as a byte stream.
//!
//! NATS gives frame boundaries no meaning, so a payload is passed on as it arrives. No frame is
//! gathered whole, and the length that one announces sizes nothing.

use std::io::IoSlice;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Fault;
use super::upgrade::{self, Origins};

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const MAX_CONTROL: u64 = 125;
const NORMAL_CLOSURE: u16 = 1000;
const PROTOCOL_ERROR: u16 = 1002;

enum Side {
    Server(Arc<Origins>),
    /// With the key that the server must answer with.
    Client(String),
}

/// The frame that is being read.
#[derive(Clone, Copy)]
struct Frame {
    opcode: u8,
    left: u64,
    /// Turned so that its first byte is for the next byte of the payload.
    mask: [u8; 4],
}

/// One end of a WebSocket.
pub struct WebSocket {
    side: Side,
    is_open: bool,
    /// The HTTP head, a frame's header or a control frame's payload, as far as it has come.
    partial: Vec<u8>,
    frame: Option<Frame>,
    /// What goes out before any more data.
    owed: Vec<u8>,
    /// Only the latest ping needs an answer.
    ping: Option<Vec<u8>>,
    close_code: u16,
    pub has_peer_closed: bool,
}

impl WebSocket {
    pub fn accept(origins: Arc<Origins>) -> Self {
        Self::new(Side::Server(origins), Vec::new())
    }

    pub fn connect(host: &str, path: &str) -> Self {
        let mut request = Vec::new();
        Self::new(Side::Client(upgrade::request(host, path, &mut request)), request)
    }

    fn new(side: Side, owed: Vec<u8>) -> Self {
        Self {
            side,
            is_open: false,
            partial: Vec::new(),
            frame: None,
            owed,
            ping: None,
            close_code: NORMAL_CLOSURE,
            has_peer_closed: false,
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn has_output(&self) -> bool {
        !self.owed.is_empty() || self.ping.is_some()
    }

    /// Appends to `plain` the data in `bytes`.
    pub fn open(&mut self, mut bytes: &[u8], plain: &mut Vec<u8>) -> Result<(), Fault> {
        if !self.is_open {
            return self.upgrade(bytes, plain);
        }
        while !self.has_peer_closed {
            let mut frame = match self.frame.take() {
                Some(frame) => frame,
                None => match self.read_header(&mut bytes) {
                    Ok(Some(frame)) => frame,
                    Ok(None) => break,
                    Err(cause) => {
                        self.close_code = PROTOCOL_ERROR;
                        return Err(Fault::WebSocket(cause.to_owned()));
                    }
                },
            };
            let payload;
            (payload, bytes) = bytes.split_at(frame.left.min(bytes.len() as u64) as usize);
            let out = if frame.opcode < CLOSE { &mut *plain } else { &mut self.partial };
            append_masked(payload, &mut frame.mask, out);
            frame.left -= payload.len() as u64;
            if frame.left > 0 {
                self.frame = Some(frame);
                break;
            }
            match frame.opcode {
                PING => self.ping = Some(self.partial.clone()),
                CLOSE => self.has_peer_closed = true,
                _ => {}
            }
            self.partial.clear();
        }
        Ok(())
    }

    #[cold]
    fn upgrade(&mut self, bytes: &[u8], plain: &mut Vec<u8>) -> Result<(), Fault> {
        self.partial.extend_from_slice(bytes);
        // Parsing after each byte of a slow request would take quadratic time.
        if !bytes.contains(&b'\n') && self.partial.len() < upgrade::MAX_HEAD {
            return Ok(());
        }
        let len = match &self.side {
            Side::Server(origins) => upgrade::answer(&self.partial, origins, &mut self.owed),
            Side::Client(key) => upgrade::check_response(&self.partial, key),
        };
        let Some(len) = len.map_err(Fault::WebSocket)? else { return Ok(()) };
        self.is_open = true;
        let head = std::mem::take(&mut self.partial);
        self.open(&head[len..], plain)
    }

    fn read_header(&mut self, bytes: &mut &[u8]) -> Result<Option<Frame>, &'static str> {
        let wanted = |header: &[u8]| match header.get(1) {
            None => 2,
            Some(second) => {
                let extended = [(126, 2), (127, 8)].iter().find(|it| it.0 == second & !MASKED);
                2 + extended.map_or(0, |it| it.1) + if second & MASKED == 0 { 0 } else { 4 }
            }
        };
        while self.partial.len() < wanted(&self.partial) {
            let Some(byte) = bytes.split_off_first() else { return Ok(None) };
            self.partial.push(*byte);
        }
        let (first, second, rest) = (self.partial[0], self.partial[1], &self.partial[2..]);
        if (second & MASKED != 0) != matches!(self.side, Side::Server(_)) {
            return Err("a client's frames must be masked, and a server's must not");
        }
        let masked = rest.split_last_chunk().filter(|_| second & MASKED != 0);
        let (length, mask) = masked.map_or((rest, [0; 4]), |(length, mask)| (length, *mask));
        let left = match length {
            [] => u64::from(second & !MASKED),
            _ => length.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)),
        };
        self.partial.clear();
        match first & !FINAL {
            opcode @ (CONTINUATION | TEXT | BINARY) => Ok(Some(Frame { opcode, left, mask })),
            opcode @ (CLOSE | PING | PONG) if first & FINAL != 0 && left <= MAX_CONTROL => {
                Ok(Some(Frame { opcode, left, mask }))
            }
            _ => Err("a frame is compressed, of an unknown kind, or too long for its kind"),
        }
    }

    /// Hands `put` what is owed, and then `data` as one frame.
    pub fn seal(&mut self, data: &[IoSlice<'_>], put: impl FnOnce(&[IoSlice<'_>])) {
        if let Some(ping) = self.ping.take() {
            self.write_frame(PONG, &[IoSlice::new(&ping)]);
        }
        let len = data.iter().map(|part| part.len()).sum();
        let is_server = matches!(self.side, Side::Server(_));
        match len {
            0 => {}
            _ if is_server => self.write_header(BINARY, len, 0),
            _ => self.write_frame(BINARY, data),
        }
        let mut parts = SmallVec::<[_; 8]>::from_slice(&[IoSlice::new(&self.owed)]);
        parts.extend_from_slice(if is_server { data } else { &[] });
        put(&parts);
        drop(parts);
        self.owed.clear();
    }

    /// Owes the closing frame.
    pub fn close(&mut self) {
        self.ping = None;
        if self.is_open {
            self.write_frame(CLOSE, &[IoSlice::new(&self.close_code.to_be_bytes())]);
        }
    }

    fn write_frame(&mut self, opcode: u8, payload: &[IoSlice<'_>]) {
        let len = payload.iter().map(|part| part.len()).sum();
        let mut mask = [0; 4];
        if matches!(self.side, Side::Server(_)) {
            self.write_header(opcode, len, 0);
        } else {
            mask = rand::random();
            self.write_header(opcode, len, MASKED);
            self.owed.extend_from_slice(&mask);
        }
        payload.iter().for_each(|part| append_masked(part, &mut mask, &mut self.owed));
    }

    fn write_header(&mut self, opcode: u8, len: usize, masked: u8) {
        let (short, extended) = match len {
            0..126 => (len as u8, 0),
            126..65_536 => (126, 2),
            _ => (127, 8),
        };
        self.owed.extend_from_slice(&[FINAL | opcode, masked | short]);
        self.owed.extend_from_slice(&(len as u64).to_be_bytes()[8 - extended..]);
    }
}

fn append_masked(bytes: &[u8], mask: &mut [u8; 4], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(bytes);
    if *mask == [0; 4] {
        return;
    }
    let (words, rest) = out[start..].as_chunks_mut::<4>();
    let key = u32::from_ne_bytes(*mask);
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ key).to_ne_bytes());
    rest.iter_mut().zip(*mask).for_each(|(byte, key)| *byte ^= key);
    mask.rotate_left(rest.len());
}
