use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::thread;

use bruit::gossip::ClusterKey;
use bruit::{Ban, DownReason, Error, PublishError};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::*;

fn next_change(subscription: &mut Subscription) -> (NodeId, Option<DownReason>) {
    match subscription.recv_timeout(PATIENCE).unwrap() {
        Event::NeighborUp(peer) => (peer.id, None),
        Event::NeighborDown(peer, reason) => (peer.id, Some(reason)),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_peer_comes_and_goes_once_however_many_lanes_link_to_it() {
    let first = ready(config(2));
    let mut early = first.subscribe("none").unwrap();
    let second = ready(joining(&first, 1));
    assert_eq!(next_change(&mut early), (second.id(), None));
    let mut late = first.subscribe("none").unwrap();
    assert_eq!(next_change(&mut late), (second.id(), None));
    assert!(second.shutdown(PATIENCE));
    for subscription in [&mut early, &mut late] {
        assert_eq!(next_change(subscription), (second.id(), Some(DownReason::Left)));
    }
}

#[test]
fn a_shutdown_under_load_sends_every_message_that_was_accepted() {
    let first = ready(config(1));
    let second = ready(joining(&first, 2));
    let subscribe = |node: &Node| node.subscribe_with_buffer("ticks", 1 << 30).unwrap();
    let mut subscriptions = [&first, &second, &second].map(subscribe);
    let mut publisher = second.publisher().unwrap();
    let publishing = thread::spawn(move || {
        let mut publish =
            |number: u64| publisher.publish(Message::new("ticks", &number.to_le_bytes()));
        (0..).find_map(|number| Some(number).zip(publish(number).err())).unwrap()
    });
    subscriptions.iter_mut().for_each(|each| expect_numbers(each, 0..10_000));
    assert!(second.shutdown(PATIENCE));
    let (accepted, error) = publishing.join().unwrap();
    assert_eq!(error, PublishError::Closed);
    subscriptions.iter_mut().for_each(|each| expect_numbers(each, 10_000..accepted));
    while subscriptions[1].recv().is_some() {}
    assert!(!second.is_ready() && !second.is_running());
    assert!(matches!(second.publisher(), Err(Error::Unresponsive(_))));
}

#[test]
fn a_port_in_use_is_named_and_a_stopped_node_frees_it() {
    let first = ready(config(2));
    let mut config = config(1);
    config.node.listen = first.addresses().listen;
    let error = Node::start(config.clone()).err().unwrap().to_string();
    assert!(error.contains(&format!("cannot listen on {}", config.node.listen)), "{error}");
    drop(first);
    ready(config);
}

#[test]
fn the_node_key_outlives_the_node_and_only_its_owner_can_read_it() {
    let directory = tempfile::tempdir().unwrap();
    let mut config = config(1);
    config.node.data_dir = Some(directory.path().join("data"));
    let path = directory.path().join("data/node.key");
    let node = ready(config.clone());
    let (id, text) = (node.id(), fs::read_to_string(&path).unwrap());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let error = Node::start(config.clone()).err().unwrap().to_string();
    assert!(error.ends_with("another node is using it"), "{error}");
    drop(node);

    fs::write(&path, format!("\u{feff}{}\r\n\r\n", text.trim())).unwrap();
    assert_eq!(ready(config.clone()).id(), id);
    fs::write(&path, text.replace("node1", "node2")).unwrap();
    let error = Node::start(config).err().unwrap().to_string();
    assert!(error.contains("node.key is damaged or from a later release"), "{error}");
}

#[test]
fn a_reload_applies_keys_and_seeds_or_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let keys = [(); 2].map(|()| ClusterKey::generate());
    fs::write(&file, keys[0].reveal()).unwrap();
    let mut config = config(2);
    config.node.key_file = Some(file.path().to_owned());
    let (first, second) = (ready(config.clone()), ready(config.clone()));
    let mut changes = second.subscribe("none").unwrap();
    let key_ids = || second.report(PATIENCE).unwrap().keys;

    config.node.seed.push(first.addresses().listen.into());
    fs::write(&file, "not a key").unwrap();
    assert!(matches!(second.reload(&config), Err(Error::Config(_))));
    assert_eq!(key_ids(), [keys[0].id().to_string()]);

    fs::write(&file, keys.each_ref().map(ClusterKey::reveal).join("\n")).unwrap();
    config.node.dedup_keys += 1;
    assert_eq!(second.reload(&config).unwrap(), ["dedup_keys"]);
    assert_eq!(key_ids(), keys.map(|key| key.id().to_string()));
    assert_eq!(next_change(&mut changes), (first.id(), None));
}

#[test]
fn a_ban_ends_a_link_until_it_runs_out() {
    let first = ready(config(2));
    let second = ready(joining(&first, 1));
    let mut changes = first.subscribe("none").unwrap();
    assert_eq!(next_change(&mut changes), (second.id(), None));
    first.ban(Ban::Node(second.id()), None).unwrap();
    assert_eq!(next_change(&mut changes), (second.id(), Some(DownReason::Banned)));
    assert_eq!(first.report(PATIENCE).unwrap().bans[0].seconds_left, None);
    first.ban(Ban::Node(second.id()), Some(SHORT)).unwrap();
    assert_eq!(next_change(&mut changes), (second.id(), None));
    assert!(!first.unban(Ban::Node(second.id())).unwrap());
}

#[test]
fn shards_keep_to_the_allowed_cpus_and_sleep_when_idle() {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).unwrap();
    let last = (0..CpuSet::count()).rfind(|cpu| allowed.is_set(*cpu).unwrap()).unwrap();
    let node = thread::spawn(move || {
        let mut only = CpuSet::new();
        only.set(last).unwrap();
        sched_setaffinity(this_thread, &only).unwrap();
        ready(Config::ephemeral())
    });
    let node = node.join().unwrap();
    let shards = node.report(PATIENCE).unwrap().shards;
    assert!(shards.iter().map(|shard| (shard.cpu, shard.lanes.len())).eq([(last, 8)]));
    let (start, turns) = (std::time::Instant::now(), count(&node, "io_turns"));
    thread::sleep(5 * SHORT);
    let rate = (count(&node, "io_turns") - turns) as f64 / start.elapsed().as_secs_f64();
    assert!(rate < 200.0, "{rate} turns a second");
}
