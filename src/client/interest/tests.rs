//! The parts of a dispatcher. Whole ones are tested in the simulator, and as real processes.

use std::sync::Arc;

use proptest::prelude::*;

use super::accounts::Sent;
use super::claims::Grants;
use super::entry::{items, put_range, read_range};
use super::*;
use crate::gossip::state::{self, Boot, Change};
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Config, Identity, Message, NodeId, Position, Record, Run};

/// Has a member for everything, and counts its jobs.
struct Everyone(usize);

impl Subscribers for Everyone {
    fn deliver(&mut self, _: u8, _: &Offer<'_>) -> bool {
        self.0 += 1;
        true
    }

    fn listener(&mut self, _: &[u8], _: u8, _: Option<GroupId>) -> Option<Vec<u8>> {
        Some(b">".to_vec())
    }

    fn tell_unheard(&mut self, _: u8, _: u64, _: &[u8]) {}

    fn is_drained(&self) -> bool {
        false
    }
}

fn dispatcher() -> Dispatcher {
    let address = ([127, 0, 0, 1], 1).into();
    let profile = Profile::new(Identity::from_secret([1; 32]), Config::default(), address);
    let state = State::new(&profile, state::Config::default(), Boot::default(), Arc::new(|| {}));
    Dispatcher::new(&state, &profile, Seat { life: 2, shard: 0, shards: 1 }, Arc::new(|| {}))
}

#[test]
fn the_wheel_is_even_on_every_nth_job() {
    let group = GroupId::of(b"workers");
    let members = Vec::from_iter((0..6).map(|id| (group, id)));
    for period in 1..=6 {
        let (mut wheel, mut shares) = (Wheel::default(), [0; 6]);
        let choices = std::iter::repeat_with(|| wheel.choose(&members, group, |_| true));
        choices.step_by(period).take(6000).for_each(|id| shares[id.unwrap() as usize] += 1);
        assert!(shares.iter().all(|share| (980..=1020).contains(share)), "{shares:?}");
    }
}

#[test]
fn a_roster_that_is_full_refuses_only_new_groups_and_gets_its_room_back() {
    let mut roster = Roster::new(64);
    let all = Vec::from_iter((0..).map_while(|it| roster.join(format!("a.{it}").as_bytes(), b"q")));
    assert!(all.len() > 1000 && roster.join(b"a.0", b"q") == Some(all[0]));
    while roster.poll_page().is_some() {}
    roster.leave(all.last().copied());
    assert!(roster.join(b"b", b"q").is_some());
    assert!(std::iter::from_fn(|| roster.poll_page()).count() <= 2);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_claimed_job_is_granted_to_its_first_claimant_however_often_it_is_claimed(
        claims in prop::collection::vec((0..3u8, 0..60u64, 1..20u64), 1..30)
    ) {
        let (mut grants, mut sent, mut owners) = (Grants::default(), Sent::default(), [None; 80]);
        for (shard, first, count) in claims {
            let mut claim = vec![1];
            [b"jobs", b"name"].into_iter().for_each(|field| claim.put_bytes(field));
            put_range(&(first..first + count), &mut claim);
            let claimant = (NodeId::default(), ShardId::new(0, shard));
            let ruling = grants.rule(claimant, (7, GroupId(1)), &claim, &mut sent).unwrap();
            let granted = items(Reader(&ruling[2..]), read_range).flatten();
            let owned = (first..first + count).filter(|it| *owners[*it as usize].get_or_insert(shard) == shard);
            prop_assert_eq!(Vec::from_iter(granted), Vec::from_iter(owned));
            let total = owners.iter().filter(|owner| **owner == Some(shard)).count();
            prop_assert_eq!(sent.total(claimant.1), total as u64);
        }
    }

    #[test]
    fn no_entry_or_routing_field_keeps_a_dispatcher_from_taking_its_own_job(
        inputs in prop::collection::vec(
            (1..=6u8, prop::collection::vec(prop_oneof![0..3u8, Just(b'>'), any::<u8>()], 0..60)),
            0..40,
        )
    ) {
        let (mut dispatcher, mut everyone, now) = (dispatcher(), Everyone(0), Tick::ZERO);
        let (origin, message) = (NodeId([9; 16]), &Message::new("a", b""));
        let mut roster = Roster::new(1);
        roster.join(b"a", b"q");
        dispatcher.sync(now, 0, &mut roster);
        let mut offer = |dispatcher: &mut Dispatcher, stream, routing: &[u8]| {
            let (position, mut records) = (Some(Position { stream, number: u64::MAX }), Vec::new());
            Record { routing, ..message.into() }.write(true, &mut records);
            let run = Run { origin, hops: 0, position, has_values: false, records: &records };
            dispatcher.handle_run(now, run, 0, &mut everyone);
            dispatcher.turn(now, true, |_| true, &mut everyone);
            dispatcher.poll_publish(now, |_, _| Ok(()));
            std::mem::take(&mut everyone.0)
        };
        for (kind, bytes) in inputs {
            let key = [&[kind][..], &[0; 32]].concat().into();
            let value = Some(bytes[..].into()).filter(|_| !bytes.is_empty());
            dispatcher.handle_change(now, Change::Entry { node: origin, key, value });
            offer(&mut dispatcher, 0, &bytes);
        }
        let mut field = Vec::new();
        routing::Routing::write(ShardId::new(9, 0), None, false, &mut field);
        routing::Routing::write_pick(GroupId::of(b"q"), dispatcher.own.id.pool(0), &mut field);
        prop_assert_eq!(offer(&mut dispatcher, 1, &field), 1);
    }
}
