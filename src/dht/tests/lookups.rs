//! Small networks: joining, finding, storing, and nodes that lie.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use super::network::Network;
use super::{address, host, name, secs, small};
use crate::dht::address::with_compact;
use crate::dht::bencode::Writer;
use crate::dht::krpc::{Kind, MAX_DATAGRAM, Message, write_end};
use crate::dht::query::{Query, Sender};
use crate::dht::{Config, Contact, Id, Identity, Item, ItemKey, Request, Saved, SavedError};
use crate::settings::Size;

fn global(number: usize) -> SocketAddr {
    ([198, 18, number as u8, 1 + number as u8], 6881).into()
}

/// A mock's reply to `query`, with `extra` fields already encoded.
fn reply(query: &[u8], id: Id, nodes: &[Contact], extra: &[u8]) -> Option<Vec<u8>> {
    let query = Message::parse(query).ok().filter(|message| message.kind == Kind::Query)?;
    let mut buffer = [0; MAX_DATAGRAM];
    let mut writer = Writer::new(&mut buffer);
    writer.raw(b"d1:rd2:id").string(&id.0).raw(b"5:nodes").length(26 * nodes.len());
    for node in nodes {
        with_compact(node.address, |bytes| writer.raw(&node.id.0).raw(bytes).len());
    }
    write_end(writer.raw(extra).raw(b"e"), query.transaction, Kind::Reply);
    let len = writer.len();
    Some(buffer[..len].to_vec())
}

fn ping_from(id: Id, read_only: bool) -> Vec<u8> {
    let mut buffer = [0; MAX_DATAGRAM];
    let sender = Sender { id, long_id: None, read_only };
    let len = Query::Ping { challenge: None }.write(sender, *b"abcd", &mut buffer);
    buffer[..len].to_vec()
}

#[test]
fn what_one_node_stores_on_the_eight_closest_any_other_finds() {
    let mut network = Network::plain(100);
    let mut others: Vec<_> = network.hosts[1..].iter().map(|host| host.contact()).collect();
    others.sort_by_key(|contact| contact.id.distance(&name(1)));
    assert_eq!(network.ask(0, Request::Announce(name(1), Some(80))).stored_on, others[..8]);
    network.ask(1, Request::Announce(name(1), None));
    let peers = [SocketAddr::new(host(0).ip(), 80), host(1)];
    assert_eq!(network.ask(2, Request::GetPeers(name(1))).peers, peers.into());

    let item = Item::from_encoded(b"d1:ali1ei2eee").unwrap();
    network.ask(3, Request::Put(item.clone(), None));
    assert_eq!(network.ask(4, Request::Get(item.target(), vec![])).item, Some(item.clone()));

    let version = |seq| item.clone().sign(&ItemKey::from_secret(&[1; 32]), b"salt", seq).unwrap();
    network.ask(5, Request::Put(version(1), None));
    network.ask(6, Request::Put(version(2), Some(1)));
    let stale = network.ask(6, Request::Put(version(1), None));
    assert_eq!((stale.stored_on.len(), stale.refused.unwrap().code), (0, 302));
    assert_eq!(
        network.ask(7, Request::Get(version(2).target(), b"salt".into())).item,
        Some(version(2))
    );
}

#[test]
fn what_has_expired_is_freed_within_a_minute() {
    let (dht_peer_bytes, dht_item_bytes) = (Size::mib(8), Size::mib(4));
    let config = |number| Config { dht_peer_bytes, dht_item_bytes, ..small(host(number)) };
    let mut network = Network::settled(1, 2, config);
    for number in 0..30 {
        network.ask(1, Request::Announce(name(number), None));
        network.ask(1, Request::Put(Item::from_bytes(&name(number).0).unwrap(), None));
    }
    for (minutes, expected) in [(44, (30, 30)), (2, (0, 30)), (75, (0, 0))] {
        network.run(secs(60 * minutes));
        let status = network.hosts[0].shared.status();
        assert_eq!((status.info_hashes, status.items), expected);
    }
}

#[test]
fn a_node_of_four_shards_joins_and_is_joined_like_any_other() {
    let mut network = Network::new(1);
    let saved = Identity::generate(&mut network.rng).into();
    network.restore(&small(host(0)), saved, 4, &[]);
    (1..7).for_each(|number| assert_eq!(network.add(&small(host(number)), &[host(0)]), number));
    network.run(secs(10));
    assert!(network.hosts.iter().all(|host| host.contacts().len() == 6));
    assert_eq!(network.ask(0, Request::Announce(name(1), None)).stored_on.len(), 6);
    assert!(network.hosts[0].shards.iter().all(|shard| shard.stats().traffic.reply_bytes > 0));
}

#[test]
fn a_dual_stack_node_fills_both_tables_from_one_bootstrap_address() {
    let v6 = |number: usize| address(&format!("[fd00::{}]:6881", number + 1));
    let config = |number| Config { dht_ipv6: Some(v6(number)), ..small(host(number)) };
    let mut network = Network::settled(1, 20, config);
    let newcomer = network.add(&config(20), &[host(0)]);
    network.run(secs(5));
    assert!(network.hosts[newcomer].shared.status().tables.iter().all(|table| table.contacts >= 8));
    assert_eq!(network.ask(newcomer, Request::Announce(name(1), None)).stored_on.len(), 16);
    assert_eq!(network.ask(1, Request::GetPeers(name(1))).peers, [host(20), v6(20)].into());
}

#[test]
fn a_read_only_node_finds_things_but_enters_no_table() {
    let mut network = Network::plain(10);
    network.ask(1, Request::Announce(name(1), None));
    let reader = network.add(&Config { dht_read_only: true, ..small(host(10)) }, &[host(0)]);
    assert_eq!(network.ask(reader, Request::GetPeers(name(1))).peers, [host(1)].into());
    network.run(secs(60));
    assert_eq!(network.hosts[reader].shards[0].stats().drops.read_only, 0, "nobody asks it");
    assert!(
        network.hosts.iter().flat_map(|host| host.contacts()).all(|each| each.address != host(10))
    );
}

#[test]
fn a_lost_bootstrap_packet_is_retried_within_a_second_and_a_late_router_is_found() {
    let mut network = Network::new(1);
    let joiner = network.add(&small(host(1)), &[host(0)]);
    network.run(Duration::from_millis(100));
    network.add(&small(host(0)), &[]);
    network.run(Duration::from_millis(1500));
    assert_eq!(network.hosts[joiner].contacts().len(), 1);

    let early = network.add(&small(host(3)), &[host(2)]);
    network.run(secs(3600));
    assert!(network.hosts[early].shards[0].poll_wants_names());
    network.add(&small(host(2)), &[]);
    network.run(secs(80));
    assert_eq!(network.hosts[early].contacts().len(), 1);
}

#[test]
fn dead_contacts_stop_being_handed_out_and_a_table_recovers_from_an_outage() {
    let mut network = Network::plain(30);
    network.hosts[20..].iter_mut().for_each(|host| host.dead = true);
    network.run(secs(17 * 60));
    let is_live = |contact: &Contact| (0..20).any(|number| host(number) == contact.address);
    assert!(network.hosts[..20].iter().all(|host| host.contacts().iter().all(is_live)));

    network.hosts[0].dead = true;
    network.loss = 1.0;
    network.run(secs(3600));
    assert_eq!(network.hosts[1].contacts(), []);
    network.loss = 0.0;
    network.run(secs(120));
    assert_eq!(network.ask(1, Request::FindNode(name(1))).closest.len(), 8);
}

#[test]
fn a_restarted_node_keeps_its_id_and_needs_no_bootstrap_node() {
    let mut network = Network::plain(30);
    let (before, text) = (network.hosts[5].contact(), network.hosts[5].shared.saved().to_json());
    let contacts = network.hosts[5].contacts();
    network.hosts[5].dead = true;
    let saved = Saved::from_json(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let after = network.restore(&small(host(5)), saved, 1, &[]);
    assert_eq!(
        network.hosts[after].shared.saved().to_json(),
        text,
        "nothing is lost before it joins"
    );
    network.run(secs(2));
    assert_eq!(network.hosts[after].contact(), before);
    assert!(network.hosts[after].contacts().len() >= contacts.len());

    assert_eq!(Saved::from_json(&text[..100]).err(), Some(SavedError::Damaged));
    assert_eq!(Saved::from_json(r#"{"version": 2}"#).err(), Some(SavedError::Version(2)));
}

#[test]
fn a_translated_node_ties_its_id_to_its_address_once_several_networks_agree() {
    for (others, agreed) in [(3, false), (12, true)] {
        let mut network = Network::settled(1, others, |number| small(global(number)));
        assert!(network.hosts.iter().all(|host| host.contact().conforms()));
        let hidden = network.add(&small(host(1)), &[global(0)]);
        network.translate(hidden, global(100));
        network.run(secs(60));
        assert_eq!(network.hosts[hidden].contact().conforms(), agreed);
        assert_eq!(network.hosts[hidden].shared.status().tables[0].external.is_some(), agreed);
        assert_eq!(
            network.ask(0, Request::FindNode(network.hosts[hidden].contact().id)).closest[0]
                .address,
            global(100)
        );
    }
}

#[test]
fn enforcing_ids_keeps_writes_off_a_node_that_chose_its_own() {
    for dht_enforce_ids in [false, true] {
        let mut network = Network::settled(1, 5, |number| small(global(number)));
        network.mock = Box::new(|_, _, query| reply(query, name(1), &[], b"5:token1:t"));
        let writer =
            network.add(&Config { dht_enforce_ids, ..small(global(9)) }, &[global(0), global(50)]);
        let stored_on = network.ask(writer, Request::Announce(name(1), None)).stored_on;
        assert_eq!(stored_on.len(), if dht_enforce_ids { 5 } else { 6 });
        assert_eq!(
            network.hosts[writer].contacts().iter().any(|each| each.id == name(1)),
            !dht_enforce_ids
        );
    }
}

#[test]
fn the_long_id_is_trusted_only_after_a_fresh_proof() {
    let mut network = Network::settled(1, 4, |number| Config {
        dht_dual_id: number < 3,
        ..small(global(number))
    });
    assert_eq!(network.hosts[0].shared.status().tables[0].proven, 2);
    let mut proven = |node| network.ask(0, Request::Ping(node)).pong.unwrap().id2.map(hex::encode);
    let [with, without] = [global(1), global(3)].map(&mut proven);
    assert_eq!([with, without], [1, 3].map(|index| network.hosts[index].shared.status().id2));

    // An impostor shows the key and salt, but its signature is for another challenge or asker.
    let identity = Identity::generate(&mut network.rng);
    for (fresh, asker, trusted) in
        [(true, global(0), true), (false, global(0), false), (true, global(7), false)]
    {
        let identity = identity.clone();
        network.mock = Box::new(move |_, _, query| {
            let challenge = Message::parse(query).ok()?.body.challenge?.try_into().ok()?;
            let asker = with_compact(asker, <[u8]>::to_vec);
            let signature = identity.prove(if fresh { challenge } else { &[0; 16] }, &asker);
            let (long_id, key, salt) = (identity.long_id(), identity.public_key(), identity.salt());
            let proof = [
                b"3:id232:",
                &long_id[..],
                b"1:k32:",
                &key,
                b"4:salt8:",
                salt,
                b"3:sig64:",
                &signature,
            ];
            Some(
                [
                    b"d2:ip6:",
                    &asker[..],
                    &reply(query, identity.id(None), &[], &proof.concat())?[1..],
                ]
                .concat(),
            )
        });
        assert_eq!(network.ask(0, Request::Ping(global(50))).pong.unwrap().id2.is_some(), trusted);
    }
}

#[test]
fn one_address_with_many_ids_near_ours_gets_one_place_at_most() {
    let mut network = Network::plain(10);
    let own = network.hosts[0].contact().id;
    let sybil = move |port: u16| {
        let mut id = own;
        id.0[19] ^= port as u8;
        Contact { id, address: SocketAddr::new(host(66).ip(), port) }
    };
    let siblings: Vec<_> = (1..=8).map(sybil).collect();
    network.mock = Box::new(move |_, to, query| reply(query, sybil(to.port()).id, &siblings, b""));
    (1..40)
        .map(sybil)
        .for_each(|each| network.send(each.address, host(0), ping_from(each.id, false)));
    network.run(secs(1000));
    let is_sybil = |contact: &&Contact| contact.address.ip() == host(66).ip();
    assert_eq!(network.hosts[0].contacts().iter().filter(is_sybil).count(), 1);
    assert_eq!(network.ask(1, Request::FindNode(own)).closest.iter().filter(is_sybil).count(), 1);
}

#[test]
fn a_node_that_changes_its_id_and_the_silent_nodes_that_it_lists_are_never_stored() {
    let mut network = Network::plain(10);
    let mut answers = 0;
    network.mock = Box::new(move |_, to, query| {
        answers += 1;
        let near =
            Message::parse(query).ok()?.body.target.and_then(Id::from_slice).unwrap_or_default();
        let ghost = |number: usize| {
            let mut id = near;
            id.0[19] ^= 1 + number as u8;
            Contact { id, address: host(1000 + 20 * answers + number) }
        };
        reply(query, name(answers), &(0..20).map(ghost).collect::<Vec<_>>(), b"")
            .filter(|_| to == host(66))
    });
    let victim = network.add(&small(host(10)), &[host(66), host(0)]);
    network.send(host(66), host(10), ping_from(name(0), false));
    assert_eq!(network.ask(victim, Request::GetPeers(name(1))).closest.len(), 8);
    network.run(secs(100));
    let is_honest = |contact: &Contact| (0..=10).any(|number| host(number) == contact.address);
    assert!(network.hosts.iter().all(|host| host.contacts().iter().all(is_honest)));
    assert!(network.hosts[victim].shards[0].stats().drops.changed_id > 0);
}

#[test]
fn a_stranger_cannot_aim_the_node_at_private_or_group_addresses() {
    let mut network = Network::new(1);
    let listed = [
        "127.0.0.1:1",
        "10.0.0.1:1",
        "169.254.0.1:1",
        "224.0.0.1:1",
        "0.0.0.0:1",
        "198.18.9.9:0",
        "198.18.9.9:1",
    ];
    let nodes: Vec<_> = (0..)
        .zip(listed)
        .map(|(number, text)| Contact { id: name(number), address: address(text) })
        .collect();
    let asked = Rc::new(RefCell::new(std::collections::BTreeSet::new()));
    let log = asked.clone();
    network.mock = Box::new(move |_, to, query| {
        log.borrow_mut().insert(to);
        reply(query, name(99), &nodes, b"").filter(|_| to == global(1))
    });
    network.add(&small(global(0)), &[global(1)]);
    network.run(secs(30));
    assert_eq!(*asked.borrow(), [global(1), address("198.18.9.9:1")].into());
}

#[test]
fn forged_sources_draw_few_pings_and_read_only_ones_none() {
    for (read_only, expected) in [(false, 1..=55), (true, 0..=0)] {
        let (mut network, pings) = (Network::plain(1), Rc::new(Cell::new(0)));
        let count = pings.clone();
        network.mock = Box::new(move |_, _, datagram| {
            count
                .set(count.get() + usize::from(Message::parse(datagram).ok()?.kind == Kind::Query));
            None
        });
        (1..2000).for_each(|number| {
            network.send(host(number), host(0), ping_from(name(number), read_only))
        });
        network.run(secs(60));
        assert!(expected.contains(&pings.get()), "{}", pings.get());
        assert_eq!(network.hosts[0].contacts(), []);
    }
}

#[test]
fn a_forged_item_and_a_reply_from_another_address_are_ignored() {
    let mut network = Network::plain(1);
    let target = Item::from_bytes(b"real").unwrap().target();
    network.mock = Box::new(|_, _, query| reply(query, name(1), &[], b"1:v4:fake"));
    let reader = network.add(&small(host(1)), &[host(66)]);
    let outcome = network.ask(reader, Request::Get(target, vec![]));
    assert_eq!((outcome.closest.len(), outcome.item), (1, None));

    let overheard = Rc::new(RefCell::new(None));
    let log = overheard.clone();
    network.mock =
        Box::new(move |_, _, query| log.replace(reply(query, name(2), &[], b"")).and(None));
    let ticket = network.start(0, Request::Ping(host(67)));
    network.run(Duration::from_millis(1));
    network.send(host(68), host(0), overheard.take().unwrap());
    network.run(secs(10));
    assert_eq!(network.finished[&(0, ticket)].1.pong, None);
    assert_eq!(network.hosts[0].shards[0].stats().drops.unsolicited, 1);
}

#[test]
fn a_put_names_the_version_to_replace_only_to_nodes_that_returned_one() {
    let mut network = Network::new(1);
    let puts = Rc::new(RefCell::new(Vec::new()));
    let log = puts.clone();
    network.mock = Box::new(move |_, to, query| {
        let has = |field: &[u8]| memchr::memmem::find(query, field).is_some();
        if has(b"1:q3:put") {
            log.borrow_mut().push((to, has(b"3:casi1e")));
        }
        let is_holder = to == host(66);
        let fields: &[u8] = if is_holder { b"5:token1:t1:v3:old" } else { b"5:token1:t" };
        reply(query, name(1 + usize::from(is_holder)), &[], fields)
    });
    let writer = network.add(&small(host(1)), &[host(66), host(67)]);
    let key = crate::dht::ItemKey::from_secret(&[7; 32]);
    let item = Item::from_bytes(b"new").unwrap().sign(&key, b"", 2).unwrap();
    network.ask(writer, Request::Put(item, Some(1)));
    puts.borrow_mut().sort();
    assert_eq!(*puts.borrow(), [(host(66), true), (host(67), false)]);
}

#[test]
fn a_search_keeps_three_queries_in_flight_and_requests_queue_up_to_a_limit() {
    let mut network = Network::plain(40);
    let sent = |network: &Network| network.hosts[0].shards[0].stats().traffic.queries_sent;
    let before = sent(&network);
    network.start(0, Request::FindNode(name(0)));
    network.run(Duration::from_millis(1));
    assert_eq!(sent(&network) - before, 3);

    let now = network.now;
    let start = |number| network.hosts[0].shards[0].start(now, Request::FindNode(name(number)));
    assert_eq!((0..5000).filter_map(start).count(), 4096);
    network.run(secs(120));
    assert_eq!(
        network.finished.values().filter(|(_, outcome)| outcome.closest.len() == 8).count(),
        4097
    );
}
