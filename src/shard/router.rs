//! Takes each piece of input to the lane or service that it is for, on this shard or another.

use std::any::{Any, TypeId};
use std::net::{SocketAddr, TcpStream};

use super::greeter::Greeter;
use super::lanes::Greeted;
use super::members::Members;
use super::owners::{Owner, Owners};
use super::remote::Mailbox;
use super::service::{Context, Service};
use super::switch::Switch;
use crate::io::{Event, ListenerId, Outbox, Streams};
use crate::time::Tick;

/// All of a shard but its I/O driver.
pub(super) struct Router {
    pub shard: usize,
    pub now: Tick,
    pub outbox: Outbox,
    pub owners: Owners,
    pub switch: Switch,
    pub greeter: Greeter,
    pub members: Members,
    pub services: Vec<Box<dyn Service>>,
    pub mailboxes: Vec<Mailbox>,
    pub lane_count: u8,
    pub next_placement: usize,
}

impl Router {
    /// Runs `call` on the service at `index`.
    #[inline]
    pub fn with_service<R>(
        &mut self,
        streams: &mut Streams,
        index: u8,
        call: impl FnOnce(&mut dyn Service, &mut Context<'_>) -> R,
    ) -> R {
        let Self { now, outbox, owners, switch, services, .. } = self;
        let service = services[usize::from(index)].as_mut();
        let result = call(
            service,
            &mut Context { now: *now, outbox, streams, owners, switch, service: index },
        );
        switch.note_interest(index, service);
        result
    }

    pub fn each_service(
        &mut self,
        streams: &mut Streams,
        mut call: impl FnMut(&mut dyn Service, &mut Context<'_>),
    ) {
        for index in 0..self.services.len() as u8 {
            self.with_service(streams, index, &mut call);
        }
    }

    pub fn find_service(&self, kind: TypeId) -> Option<u8> {
        (0..self.services.len() as u8).find(|index| self.kind_of(*index) == kind)
    }

    fn kind_of(&self, index: u8) -> TypeId {
        let service: &dyn Any = self.services[usize::from(index)].as_ref();
        service.type_id()
    }

    #[inline]
    pub fn handle(&mut self, streams: &mut Streams, event: Event<'_>) {
        let now = self.now;
        let service = match event {
            Event::Datagrams { socket, .. }
                if let Some(service) = self.owners.sockets[usize::from(socket.0)] =>
            {
                service
            }
            Event::Datagrams { socket, from, segment_size, bytes } => {
                for datagram in bytes.chunks_mut(segment_size) {
                    if !self.switch.lanes.handle_datagram(now, socket, from, datagram) {
                        self.switch.drops.wrong_lane += 1;
                    }
                }
                return;
            }
            Event::Accepted { listener, socket, from } => {
                return self.accept(streams, listener, socket, from);
            }
            Event::Connected { stream }
            | Event::Received { stream, .. }
            | Event::Drained { stream }
            | Event::Closed { stream, .. } => match self.owners.get(stream) {
                Owner::Service(service) => service,
                Owner::Lane(slot, key) => {
                    return self.switch.lanes.handle_stream(now, slot, key, event);
                }
                Owner::Greeter => {
                    if let Some(connection) = self.greeter.handle(streams, stream, event) {
                        self.pass_to_lane(connection);
                    }
                    return;
                }
            },
        };
        self.with_service(streams, service, |service, cx| service.handle_io(cx, event));
    }

    fn accept(
        &mut self,
        streams: &mut Streams,
        listener: ListenerId,
        socket: TcpStream,
        from: SocketAddr,
    ) {
        let Some(service) = self.owners.listeners[usize::from(listener.0)] else {
            let (owners, drops) = (&mut self.owners, &mut self.switch.drops);
            return self.greeter.accept(self.now, streams, owners, drops, socket, from);
        };
        let kind = self.kind_of(service);
        let offer = move |router: &mut Self, streams: &mut Streams| {
            if let Some(service) = router.find_service(kind) {
                let event = Event::Accepted { listener, socket, from };
                router.with_service(streams, service, |service, cx| service.handle_io(cx, event));
            }
        };
        let shard = self.next_placement;
        self.next_placement = (shard + 1) % self.mailboxes.len();
        // A shard that is too busy to read its mail is passed over.
        if shard == self.shard || self.mailboxes[shard].is_crowded() {
            return offer(self, streams);
        }
        self.hand_over(shard, offer);
    }

    fn pass_to_lane(&mut self, connection: Greeted) {
        let lane = connection.first_bytes[0];
        if lane >= self.lane_count {
            self.switch.drops.wrong_lane += 1;
            return;
        }
        self.hand_over(usize::from(lane) % self.mailboxes.len(), |router, streams| {
            let Self { now, switch, owners, .. } = router;
            switch.lanes.handle_connection(*now, streams, owners, connection);
        });
    }

    fn hand_over(
        &mut self,
        shard: usize,
        take: impl FnOnce(&mut Self, &mut Streams) + Send + 'static,
    ) {
        let is_posted = self.mailboxes[shard]
            .try_post(Box::new(|shard| take(&mut shard.router, shard.driver.streams())));
        self.switch.drops.connection_overflow += u64::from(!is_posted);
    }
}
