//! A node's choice of parent for one stream. The receiver decides, with a graft and a prune.

use std::cmp::Reverse;
use std::time::Duration;

use smallvec::SmallVec;

use super::peers::{Peer, PeerIndex};
use super::route::{Route, mix};
use super::scope::Scope;
use super::signal::Signal;
use super::streams::Slot;
use crate::gossip::Role;
use crate::time::Tick;

/// Further waits granted to a parent that is behind but moving.
const MAX_EXTENSIONS: u8 = 4;
/// Strikes halve every hundred ticks, so these keep a slow parent out for about half a minute.
const LAGGARD_STRIKES: u8 = 4;
/// How long a stall keeps a node from going back to a route that only looks better.
const WARY_TIME: Duration = Duration::from_secs(3);
const FAR_BEHIND_MILLIS: u32 = 200;

/// What this node and one peer have told each other of the stream.
#[derive(Clone, Copy, Default)]
pub struct Edge {
    /// How far the peer says that it has the stream, and by what route.
    pub end: u64,
    pub route: Route,
    /// What its frames call the stream, once it has introduced it.
    pub alias: Option<Slot>,
    /// Whether it has been told of the stream, and whether it waits in line to be told again.
    pub is_introduced: bool,
    pub has_news: bool,
    /// Whether it has been grafted or asked for frames. A gateway may send none otherwise.
    pub is_asked: bool,
}

/// A head that was announced, and is awaited from the parent.
#[derive(Clone, Copy)]
struct Awaited {
    end: u64,
    /// How far the stream had come when the wait was last extended.
    progress: u64,
    extensions: u8,
    until: Tick,
}

/// How a node came by its parent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    /// There has been none yet.
    #[default]
    Unattached,
    /// It has yet to bring a frame. If it is rescuing, it was chosen after a stall.
    Chosen,
    Rescuing,
    Feeding,
}

#[derive(Default)]
#[repr(C)]
pub struct Tree {
    /// For a flood, the last peer that brought something new.
    parent: Option<PeerIndex>,
    route: Route,
    standing: Standing,
    /// Whether frames have come from others than the parent, which may be cut off itself.
    has_detour: bool,
    /// Whether the latest frame came so late that retention may be running out on this node.
    is_far_behind: bool,
    /// By peer. It is extended when a peer first matters.
    edges: SmallVec<[Edge; 5]>,
    awaited: Option<Awaited>,
    /// After a stall, a better route is believed only from this time, and from a peer that has come
    /// this far: that proves the route alive.
    wary_until: (Tick, u64),
    /// Since when frames have kept leaving a parent's retention before they could be sent here.
    falling_since: Option<Tick>,
    /// The other cluster from which this node has last taken the stream.
    upstream: Option<u32>,
}

impl Tree {
    #[inline]
    pub fn parent(&self) -> Option<PeerIndex> {
        self.parent
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn edge(&self, peer: PeerIndex) -> Edge {
        self.edges.get(peer.index()).copied().unwrap_or_default()
    }

    pub fn edge_mut(&mut self, peer: PeerIndex) -> &mut Edge {
        if self.edges.len() <= peer.index() {
            self.edges.resize(peer.index() + 1, Edge::default());
        }
        &mut self.edges[peer.index()]
    }

    pub fn deadline(&self) -> Tick {
        self.awaited.map_or(Tick::NEVER, |awaited| awaited.until)
    }

    /// Whether `peer` is the parent, and has been bringing frames.
    #[inline]
    pub fn is_fed_by(&self, peer: PeerIndex) -> bool {
        self.parent == Some(peer) && self.standing == Standing::Feeding
    }

    /// Whether a peer is believed when it says that frames are gone. A gateway is only if it is of
    /// the cluster that the stream comes from or through. Even this cluster's own stream may come
    /// that way, once every member that had it has restarted.
    pub fn has_say(&self, scope: &Scope<'_>, index: PeerIndex) -> bool {
        let (home, peer) = (scope.tag.home, scope.shared.peers.get(index));
        let is_upstream = |peer: &Peer| {
            let is_foreign = home != scope.shared.home;
            (is_foreign && peer.cluster == home)
                || (self.upstream == Some(peer.cluster) && (is_foreign || peer.holder().is_none()))
        };
        self.is_fed_by(index)
            || peer.is_some_and(|peer| peer.role == Role::Member || is_upstream(peer))
    }

    fn note_upstream(&mut self, scope: &Scope<'_>, parent: PeerIndex) {
        let gateway = scope.shared.peers.get(parent).filter(|peer| peer.role == Role::Gateway);
        self.upstream = gateway.map(|peer| peer.cluster).or(self.upstream);
    }

    /// Takes the newest frame, which came from the parent.
    #[inline]
    pub fn measure(&mut self, hops: u8, age: u32) {
        (self.route.hops, self.route.delay) = (hops, Route::delay_of(age));
        self.is_far_behind = age >= FAR_BEHIND_MILLIS;
    }

    /// Takes note of who brought a new frame.
    pub fn handle_frame(&mut self, scope: &mut Scope<'_>, from: PeerIndex) {
        if scope.tag.is_flood {
            self.parent = Some(from);
        } else if self.parent != Some(from) {
            self.has_detour = true;
        } else if self.standing != Standing::Feeding {
            self.note_upstream(scope, from);
            if std::mem::replace(&mut self.standing, Standing::Feeding) == Standing::Rescuing {
                // The nodes above this one in the broken branch can now turn to it.
                self.spread_news(scope);
            }
        }
    }

    /// Whether a peer that is no child has a use for this node's head. It has none if it is known to
    /// be as far along, by as good a route.
    pub fn is_worth_telling(&self, peer: PeerIndex, end: u64) -> bool {
        let (edge, offered) =
            (self.edge(peer), Route { hops: self.route.hops.saturating_add(1), ..self.route });
        (self.parent != Some(peer) || self.has_detour)
            && (edge.end < end || offered.is_better_than(edge.route))
    }

    pub fn finish_announcing(&mut self) {
        self.has_detour = false;
    }

    /// Has the stream announced to a peer at once.
    pub fn tell(&mut self, scope: &mut Scope<'_>, to: PeerIndex) {
        if let Some(peer) = scope.shared.peers.wake(to)
            && !std::mem::replace(&mut self.edge_mut(to).has_news, true)
        {
            peer.mail.news.push_back(scope.tag.slot);
        }
    }

    pub fn spread_news(&mut self, scope: &mut Scope<'_>) {
        for peer in scope.shared.peers.indices() {
            if self.parent != Some(peer) || !self.edge(peer).is_introduced {
                self.tell(scope, peer);
            }
        }
    }

    /// Introduces the stream to every peer afresh.
    pub fn reintroduce(&mut self, scope: &mut Scope<'_>) {
        self.edges.iter_mut().for_each(|edge| edge.is_introduced = false);
        self.spread_news(scope);
    }

    /// The route that this node would have through a peer.
    fn route_through(&self, scope: &Scope<'_>, peer: PeerIndex) -> Route {
        let theirs = self.edge(peer).route;
        let hops = theirs.hops.saturating_add(1);
        if scope.shared.peers.is_member(peer) {
            return Route { hops, ..theirs };
        }
        // Each stream ranks the entries differently, which spreads streams over the gateways.
        let entry = (mix(scope.tag.id ^ u64::from(scope.cx.id.prefix())) >> 48) as u16;
        Route { crossings: theirs.crossings.saturating_add(1), entry, hops, ..theirs }
    }

    /// Takes a peer's announcement. `held` is this node's own end, as in all that follows.
    pub fn handle_head(
        &mut self,
        scope: &mut Scope<'_>,
        held: u64,
        from: PeerIndex,
        (end, route): (u64, Route),
        is_child: bool,
    ) {
        let Some(strikes) = scope.shared.peers.get(from).map(|peer| peer.strikes) else { return };
        let edge = self.edge_mut(from);
        (edge.end, edge.route) = (end, route);
        let (offered, now) = (self.route_through(scope, from), scope.cx.now);
        let lag = scope.cx.config.slowdown_lag;
        let is_quicker = offered.is_quicker_than(self.route, lag / 2);
        let is_better =
            offered.is_better_than(self.route) && !self.route.is_quicker_than(offered, lag / 4);
        let is_proven = now >= self.wary_until.0 && end >= self.wary_until.1 && strikes == 0;
        match self.parent {
            Some(parent) if parent == from => {
                self.set_route(scope, Route { delay: self.route.delay, ..offered })
            }
            None if self.standing == Standing::Unattached || (strikes == 0 && end > held) => {
                self.graft(scope, held, from, Standing::Chosen)
            }
            // Going round a slow relay spares the publisher its hints. If the slow line is this
            // node's own, the strikes end its search once it has tried each neighbour.
            Some(parent) if is_quicker && is_proven && end > held => {
                strike(scope, parent, LAGGARD_STRIKES);
                self.wary_until = (now + scope.cx.config.graft_timeout, held + 1);
                self.graft(scope, held, from, Standing::Chosen);
            }
            Some(_) if is_better && is_proven && !is_child => {
                self.graft(scope, held, from, Standing::Chosen)
            }
            _ => {}
        }
        self.expect(scope, held, from, end);
    }

    /// Starts the clock on frames that a peer has, unless it runs already.
    pub fn expect(&mut self, scope: &Scope<'_>, held: u64, holder: PeerIndex, end: u64) {
        let edge = self.edge_mut(holder);
        edge.end = edge.end.max(end);
        if end > held && self.awaited.is_none() {
            let patience = |peer| scope.shared.peers.patience(scope.cx, peer);
            let until = scope.cx.now + patience(Some(holder)).max(patience(self.parent));
            self.awaited = Some(Awaited { end, progress: held, extensions: 0, until });
        }
    }

    /// Takes a peer's word that frames are gone which it would have sent.
    pub fn handle_drop(&mut self, now: Tick, from: PeerIndex) {
        if self.parent == Some(from) {
            self.falling_since = self.falling_since.or(Some(now)).filter(|_| self.is_far_behind);
        }
    }

    /// Stops waiting for what a peer has announced and now says that it cannot send.
    pub fn retract(&mut self, peer: PeerIndex, end: u64) {
        let edge = self.edge_mut(peer);
        edge.end = edge.end.min(end);
    }

    fn set_route(&mut self, scope: &mut Scope<'_>, route: Route) {
        // Children learn a change of hops from the frames themselves.
        if std::mem::replace(&mut self.route, route).rank() != route.rank() {
            self.spread_news(scope);
        }
    }

    fn graft(&mut self, scope: &mut Scope<'_>, held: u64, parent: PeerIndex, standing: Standing) {
        let (old, is_new) = (self.parent.replace(parent), self.standing == Standing::Unattached);
        if old != Some(parent) {
            old.into_iter().for_each(|old| scope.signal(old, Signal::Prune));
            self.standing = standing;
        }
        if old.is_none() {
            self.note_upstream(scope, parent);
        }
        self.falling_since.take_if(|_| !self.is_far_behind);
        let falling_for = self.falling_since.map_or(Duration::ZERO, |since| scope.cx.now - since);
        scope.signal(parent, Signal::Graft { from: held, falling_for });
        scope.cx.counters.broadcast.grafts += 1;
        if !is_new && self.edge(parent).end < held {
            // A parent is told of no head later on, and this node may be its only way to those frames.
            self.tell(scope, parent);
        }
        self.edge_mut(parent).is_asked = true;
        self.set_route(scope, self.route_through(scope, parent));
        if is_new {
            self.spread_news(scope);
        }
    }

    /// Gives up the parent and tells every peer afresh, because the stream has a new start. What
    /// peers have announced beyond that is now awaited: they will not say it again.
    pub fn detach(&mut self, scope: &mut Scope<'_>, held: u64) {
        self.parent.take().into_iter().for_each(|old| scope.signal(old, Signal::Prune));
        (self.standing, self.awaited, self.wary_until) = Default::default();
        self.edges.iter_mut().for_each(|edge| edge.is_introduced = false);
        if let Some((holder, end)) = self.best_holder(scope, held) {
            self.expect(scope, held, holder, end);
        }
    }

    /// The peers that have said they are past `seq`.
    fn holders(&self, seq: u64) -> impl Iterator<Item = (PeerIndex, &Edge)> {
        let edges = (0..).map(PeerIndex).zip(&self.edges);
        edges.filter(move |(_, edge)| edge.end > seq && edge.alias.is_some())
    }

    /// Of the peers that have frame `seq`, the one to take the stream from.
    fn best_holder(&self, scope: &Scope<'_>, seq: u64) -> Option<(PeerIndex, u64)> {
        let best = self.holders(seq).min_by_key(|(peer, edge)| {
            let route = self.route_through(scope, *peer);
            let strikes = scope.shared.peers.get(*peer).map(|peer| peer.strikes);
            (self.parent == Some(*peer), strikes, route.rank(), Reverse(edge.end), route.hops)
        });
        best.map(|(peer, edge)| (peer, edge.end))
    }

    /// Changes parent if an announced head has not arrived in time.
    pub fn handle_timeout(&mut self, scope: &mut Scope<'_>, held: u64) {
        let now = scope.cx.now;
        let Some(awaited) = self.awaited.take_if(|awaited| awaited.until <= now) else { return };
        let Some((holder, end)) = self.best_holder(scope, held) else { return };
        if held < awaited.end {
            let is_moving = held > awaited.progress && awaited.extensions < MAX_EXTENSIONS;
            if is_moving || scope.shared.is_held_up {
                let until = now + scope.shared.peers.patience(scope.cx, self.parent);
                let extensions = awaited.extensions.saturating_add(1);
                return self.awaited =
                    Some(Awaited { progress: held, extensions, until, ..awaited });
            }
            if let Some(parent) =
                self.parent.filter(|it| held == awaited.progress && self.edge(*it).end > held)
            {
                strike(scope, parent, 1);
                // Its word may be false, or its frames may have come under an alias that is unknown here.
                if holder != parent {
                    self.retract(parent, held);
                }
                scope.signal(parent, Signal::Ask);
            }
            self.wary_until = (now + WARY_TIME, held + 1);
            self.graft(scope, held, holder, Standing::Rescuing);
        }
        self.expect(scope, held, holder, end);
    }

    /// Forgets a peer whose link has gone, and finds a new parent if that was it.
    pub fn remove(
        &mut self,
        scope: &mut Scope<'_>,
        held: u64,
        peer: PeerIndex,
        is_child: impl Fn(PeerIndex) -> bool,
    ) {
        if let Some(edge) = self.edges.get_mut(peer.index()) {
            *edge = Edge::default();
        }
        if self.parent.take_if(|parent| *parent == peer).is_none() || scope.tag.is_flood {
            return;
        }
        self.wary_until = (scope.cx.now, held + 1);
        // A peer no deeper than this node cannot be its descendant. Failing that, the next
        // announcement of something new will do.
        let above = self
            .holders(0)
            .filter(|(peer, edge)| !is_child(*peer) && edge.route.hops <= self.route.hops);
        let above = above
            .min_by_key(|(peer, edge)| (self.route_through(scope, *peer).rank(), edge.route.hops));
        let ahead = self.best_holder(scope, held).map(|(peer, _)| peer);
        if let Some(parent) = ahead.or(above.map(|(peer, _)| peer)) {
            self.graft(scope, held, parent, Standing::Chosen);
        }
    }
}

fn strike(scope: &mut Scope<'_>, index: PeerIndex, strikes: u8) {
    if let Some(peer) = scope.shared.peers.get_mut(index) {
        peer.strikes = peer.strikes.saturating_add(strikes);
    }
}
