//! TCP connections and listeners. Their state lives here; a backend only reads, writes and waits.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::address::canonical;
use super::driver::Handler;
use super::listener::Listener;
use super::spares::Spares;
use super::{Event, Stats, socket};

/// How long a closed stream may take to hand over its last bytes.
const LINGER: Duration = Duration::from_secs(5);
const ACCEPTS_PER_TURN: usize = 64;

/// One TCP connection of one shard. It never comes to mean another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId {
    index: u32,
    generation: u32,
}

impl StreamId {
    /// A small number that no other open stream has, to index a table with. It is reused.
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The id as one number.
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    /// The inverse of [`StreamId::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self { index: bits as u32, generation: (bits >> 32) as u32 }
    }
}

/// One TCP listener of one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub u16);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    /// Its owner has let go, and its last bytes are leaving.
    Closing,
    /// All is sent. Input is discarded until the peer closes, since closing with input unread
    /// resets the connection, and may destroy what was just sent.
    Draining,
}

pub(super) struct Stream {
    pub socket: TcpStream,
    phase: Phase,
    output: Vec<u8>,
    sent: usize,
    /// What a read that was already under way brought in after a pause.
    held: Vec<u8>,
    paused: bool,
    input_ended: bool,
    output_failed: bool,
    wants_drained: bool,
    changed: bool,
    /// Whether writing must wait until the socket is reported writable.
    pub blocked: bool,
    pub watch: Watch,
}

/// What a backend notes about a stream.
#[derive(Default)]
pub(super) struct Watch {
    /// A read is queued or under way.
    pub reading: bool,
    /// The kernel will report when the socket is writable.
    pub polled: bool,
    /// The socket may hold more input.
    pub readable: bool,
    /// The peer has closed its side, or the connection has failed.
    pub hung_up: bool,
}

impl Stream {
    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn wants_input(&self) -> bool {
        self.phase != Phase::Connecting && !self.paused && !self.input_ended && self.held.is_empty()
    }

    /// The bytes to write now, if there are any.
    pub fn writable_output(&self) -> Option<&[u8]> {
        (!self.blocked && self.sent < self.output.len()).then(|| &self.output[self.sent..])
    }

    fn is_owned(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Open)
    }
}

#[derive(Default)]
struct Slot {
    generation: u32,
    stream: Option<Stream>,
}

enum Notice {
    Connected,
    Drained,
    Resumed,
    Failed(io::Error),
}

/// A shard's TCP connections. Writes are gathered, and leave at the next
/// [`wait`](super::Driver::wait). A call with the id of a closed stream does nothing.
#[derive(Default)]
pub struct Streams {
    slots: Vec<Slot>,
    free: Vec<u32>,
    pub(super) listeners: Vec<Listener>,
    /// Streams that the backend should look at.
    changed: VecDeque<StreamId>,
    /// Sockets for the backend to stop watching and then close.
    pub(super) retired: Vec<(StreamId, Stream)>,
    notices: VecDeque<(StreamId, Notice)>,
    lingering: VecDeque<(Instant, StreamId)>,
    spares: Spares,
    /// What [`Streams::send`] has written that the statistics lack.
    sent_at_once: u64,
}

impl Streams {
    /// Reports each connection to `listener` as [`Event::Accepted`]. It must be non-blocking, as
    /// those from [`socket`] are.
    pub fn listen(&mut self, listener: TcpListener) -> ListenerId {
        let listener =
            Listener { socket: listener, ready: true, polled: false, resting_until: None };
        self.listeners.push(listener);
        ListenerId(self.listeners.len() as u16 - 1)
    }

    /// Starts reading a connected socket, which may have been accepted on another thread.
    pub fn adopt(&mut self, socket: TcpStream) -> io::Result<StreamId> {
        socket.set_nonblocking(true)?;
        self.insert(socket, Phase::Open)
    }

    /// Starts to connect. [`Event::Connected`] or [`Event::Closed`] follows; the caller keeps the
    /// time limit. Bytes may be written at once.
    pub fn connect(&mut self, to: SocketAddr) -> io::Result<StreamId> {
        self.connect_from(None, to)
    }

    /// The same from a given address, if that is of the same family.
    pub fn connect_from(
        &mut self,
        from: Option<std::net::IpAddr>,
        to: SocketAddr,
    ) -> io::Result<StreamId> {
        let socket = socket::open_from(from, to)?;
        match socket.connect(&canonical(to).into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self.insert(socket.into(), Phase::Connecting),
        }
    }

    /// Queues `bytes`. The caller bounds the queue, by way of [`Streams::unsent`].
    #[inline]
    pub fn write(&mut self, id: StreamId, bytes: &[u8]) {
        if let Some(output) = self.output(id) {
            output.extend_from_slice(bytes);
        }
    }

    /// The stream's queue, so that output can be built in place. Only append to it.
    /// `None` if the stream is closed, or its peer no longer takes anything.
    #[inline]
    pub fn output(&mut self, id: StreamId) -> Option<&mut Vec<u8>> {
        let stream = find(&mut self.slots, id).filter(|it| it.is_owned() && !it.output_failed)?;
        if stream.output.capacity() == 0 {
            stream.output = self.spares.take();
        }
        if !std::mem::replace(&mut stream.changed, true) {
            self.changed.push_back(id);
        }
        Some(&mut stream.output)
    }

    /// The queued bytes that the kernel has not yet taken.
    #[inline]
    pub fn unsent(&self, id: StreamId) -> usize {
        self.peek(id).map_or(0, |it| it.output.len() - it.sent)
    }

    #[inline]
    fn peek(&self, id: StreamId) -> Option<&Stream> {
        self.slots.get(id.index()).filter(|slot| slot.generation == id.generation)?.stream.as_ref()
    }

    /// Whether nothing is unsent, and the socket was not full when it was last tried.
    #[inline]
    pub fn is_writable(&self, id: StreamId) -> bool {
        self.peek(id).is_some_and(|it| it.output.is_empty() && !it.blocked)
    }

    /// Writes to a stream that [is writable](Streams::is_writable) at once, with no copy in its
    /// queue. Says how much was taken, which is everything if the peer has gone.
    pub fn send(&mut self, id: StreamId, parts: &[IoSlice<'_>]) -> usize {
        let len = parts.iter().map(|part| part.len()).sum();
        let Some(stream) = self.touch(id).filter(|it| !it.output_failed) else { return len };
        let sent = match SockRef::from(&stream.socket)
            .send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(0),
            result => result.ok(),
        };
        (stream.output_failed, stream.blocked) = (sent.is_none(), sent.is_some_and(|it| it < len));
        self.sent_at_once += sent.unwrap_or(0) as u64;
        sent.unwrap_or(len)
    }

    /// Asks for one [`Event::Drained`], as soon as the stream is writable.
    pub fn notify_drained(&mut self, id: StreamId) {
        self.change(id, |stream| stream.wants_drained = true);
    }

    /// Stops [`Event::Received`], so that TCP slows the peer. The peer's closing goes unnoticed too.
    pub fn pause(&mut self, id: StreamId) {
        self.change(id, |stream| stream.paused = true);
    }

    /// Undoes [`Streams::pause`].
    pub fn resume(&mut self, id: StreamId) {
        if self.change(id, |stream| stream.paused = false).is_some_and(|it| !it.held.is_empty()) {
            self.notices.push_back((id, Notice::Resumed));
        }
    }

    /// Closes the stream once its queue is sent, or after a few seconds. No more events follow.
    pub fn close(&mut self, id: StreamId) {
        let Some(stream) = self.change(id, |stream| stream.paused = false) else { return };
        if stream.phase == Phase::Connecting && stream.output.is_empty() {
            return self.abort(id);
        }
        stream.phase = Phase::Closing;
        stream.held = Vec::new();
        self.lingering.push_back((Instant::now() + LINGER, id));
    }

    /// Closes the stream at once and discards its queue. No more events follow.
    pub fn abort(&mut self, id: StreamId) {
        let Some(slot) = self.slots.get_mut(id.index()) else { return };
        let Some(stream) = slot.stream.take_if(|_| slot.generation == id.generation) else {
            return;
        };
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(id.index);
        self.retired.push((id, stream));
    }

    /// Gives up the socket, for another shard to adopt, and discards its queue. Call it while
    /// handling the stream's own [`Event::Received`]: only then is no read under way.
    pub fn detach(&mut self, id: StreamId) -> io::Result<TcpStream> {
        let socket = self.get(id).ok_or(io::ErrorKind::NotConnected)?.socket.try_clone();
        self.abort(id);
        socket
    }

    /// Whether any stream, even a closed one, has bytes that the kernel has not yet taken.
    pub fn has_unsent(&self) -> bool {
        self.slots.iter().flat_map(|slot| &slot.stream).any(|stream| !stream.output.is_empty())
    }

    fn insert(&mut self, socket: TcpStream, phase: Phase) -> io::Result<StreamId> {
        socket.set_nodelay(true)?;
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        slot.stream = Some(Stream {
            socket,
            phase,
            output: Vec::new(),
            sent: 0,
            held: Vec::new(),
            paused: false,
            input_ended: false,
            output_failed: false,
            wants_drained: false,
            changed: true,
            blocked: phase == Phase::Connecting,
            watch: Watch::default(),
        });
        let id = StreamId { index, generation: slot.generation };
        self.changed.push_back(id);
        Ok(id)
    }

    /// Applies an owner's `edit`, unless the stream is closed.
    fn change(&mut self, id: StreamId, edit: impl FnOnce(&mut Stream)) -> Option<&mut Stream> {
        edit(self.get(id).filter(|stream| stream.is_owned())?);
        self.touch(id)
    }
}

/// The backends' side.
impl Streams {
    pub(super) fn get(&mut self, id: StreamId) -> Option<&mut Stream> {
        find(&mut self.slots, id)
    }

    /// Puts the stream on the list for [`Streams::next_changed`].
    pub(super) fn touch(&mut self, id: StreamId) -> Option<&mut Stream> {
        let stream = find(&mut self.slots, id)?;
        if !std::mem::replace(&mut stream.changed, true) {
            self.changed.push_back(id);
        }
        Some(stream)
    }

    /// The next stream that may need a read, a write or a watch.
    pub(super) fn next_changed(&mut self) -> Option<(StreamId, &mut Stream)> {
        loop {
            let id = self.changed.pop_front()?;
            self.settle(id);
            if let Some(stream) = self.get(id) {
                stream.changed = false;
                return Some((id, self.get(id)?));
            }
        }
    }

    /// Takes the result of writing all of [`Stream::writable_output`].
    pub(super) fn handle_written(
        &mut self,
        id: StreamId,
        result: io::Result<usize>,
        stats: &mut Stats,
    ) {
        let Some(stream) = find(&mut self.slots, id) else { return };
        self.spares.note_need(stream.output.len());
        match result {
            Ok(written) => {
                stats.traffic.stream_bytes_sent += written as u64;
                stream.sent += written;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // What the peer sent before it went is still wanted. Reading will find the end.
            Err(_) => (stream.output_failed, stream.sent) = (true, stream.output.len()),
        }
        stream.blocked = stream.sent < stream.output.len();
        if stream.sent >= stream.output.len() / 2 {
            stream.output.drain(..std::mem::take(&mut stream.sent));
        }
        self.settle(id);
    }

    pub(super) fn handle_writable(&mut self, id: StreamId) {
        let Some(stream) = self.touch(id) else { return };
        stream.blocked = false;
        if stream.phase == Phase::Connecting {
            stream.phase = Phase::Open;
            match stream.socket.take_error() {
                Ok(None) => self.notices.push_back((id, Notice::Connected)),
                Ok(Some(error)) | Err(error) => self.fail(id, error),
            }
        }
    }

    /// Ends a stream that cannot be used.
    pub(super) fn fail(&mut self, id: StreamId, error: io::Error) {
        let Some(stream) = self.get(id) else { return };
        (stream.input_ended, stream.output_failed, stream.sent) = (true, true, 0);
        stream.output.clear();
        self.notices.push_back((id, Notice::Failed(error)));
    }

    /// Takes the result of a read. No bytes mean that the peer has finished.
    pub(super) fn handle_read(
        &mut self,
        id: StreamId,
        result: io::Result<&mut [u8]>,
        stats: &mut Stats,
        handler: &mut Handler<'_>,
    ) {
        let Some(stream) = self.touch(id) else { return };
        match result {
            Ok(bytes) if !bytes.is_empty() => {
                stats.traffic.stream_bytes_received += bytes.len() as u64;
                if stream.paused {
                    stream.held.extend_from_slice(bytes);
                } else if stream.is_owned() {
                    handler(Event::Received { stream: id, bytes }, self);
                }
            }
            // The read after the pause will find the end again.
            _ if stream.paused => {}
            end => {
                stream.input_ended = true;
                if stream.is_owned() {
                    self.close(id);
                    handler(Event::Closed { stream: id, error: end.err() }, self);
                }
            }
        }
    }

    /// Does what was waiting for the stream's queue to empty.
    fn settle(&mut self, id: StreamId) {
        let Some(stream) = find(&mut self.slots, id).filter(|it| it.output.is_empty()) else {
            return;
        };
        self.spares.give(std::mem::take(&mut stream.output));
        if !stream.blocked && std::mem::take(&mut stream.wants_drained) {
            self.notices.push_back((id, Notice::Drained));
        }
        match stream.phase {
            Phase::Closing | Phase::Draining if stream.input_ended => self.abort(id),
            Phase::Closing => {
                stream.phase = Phase::Draining;
                // If this fails the connection is gone, and the next read says so.
                let _ = stream.socket.shutdown(Shutdown::Write);
            }
            _ => {}
        }
    }

    /// Whether any stream has changed or been retired since the backend last looked.
    pub(super) fn needs_tending(&self) -> bool {
        !self.changed.is_empty() || !self.retired.is_empty()
    }

    /// Whether [`Streams::dispatch`] has something to do.
    pub(super) fn has_events(&self) -> bool {
        !self.notices.is_empty() || self.listeners.iter().any(Listener::may_accept)
    }

    /// Ends the lingering and resting whose time is up, and says how long until the next is.
    pub(super) fn expire(&mut self) -> Option<Duration> {
        self.spares.review(Instant::now);
        while let Some(&(deadline, id)) = self.lingering.front() {
            if self.get(id).is_some() && deadline > Instant::now() {
                break;
            }
            self.lingering.pop_front();
            self.abort(id);
        }
        let rests = self.listeners.iter_mut().filter_map(|listener| {
            listener.resting_until.take_if(|until| *until <= Instant::now());
            listener.resting_until
        });
        let next = rests.chain(self.lingering.front().map(|&(deadline, _)| deadline)).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Reports everything but reads.
    pub(super) fn dispatch(&mut self, stats: &mut Stats, handler: &mut Handler<'_>) {
        stats.traffic.stream_bytes_sent += std::mem::take(&mut self.sent_at_once);
        for _ in 0..self.notices.len() {
            let Some((id, notice)) = self.notices.pop_front() else { break };
            let Some(stream) = self.touch(id).filter(|stream| stream.is_owned()) else { continue };
            match notice {
                Notice::Connected => handler(Event::Connected { stream: id }, self),
                Notice::Drained => handler(Event::Drained { stream: id }, self),
                Notice::Resumed if stream.paused || stream.held.is_empty() => {}
                Notice::Resumed => {
                    let bytes = &mut std::mem::take(&mut stream.held);
                    handler(Event::Received { stream: id, bytes }, self);
                }
                Notice::Failed(error) => {
                    self.abort(id);
                    handler(Event::Closed { stream: id, error: Some(error) }, self);
                }
            }
        }
        for index in 0..self.listeners.len() {
            for _ in 0..ACCEPTS_PER_TURN {
                let Some((socket, from)) = self.listeners[index].accept(stats) else { break };
                handler(Event::Accepted { listener: ListenerId(index as u16), socket, from }, self);
            }
        }
    }
}

#[inline]
fn find(slots: &mut [Slot], id: StreamId) -> Option<&mut Stream> {
    slots.get_mut(id.index()).filter(|slot| slot.generation == id.generation)?.stream.as_mut()
}
