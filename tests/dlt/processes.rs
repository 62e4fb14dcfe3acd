//! The relay on real sockets, disks and time.

use bruit::dlt::BLOCK_SUBJECT;
use bruit::dlt::forge::transfer;
use bruit::dlt::log::BlockLog;
use bruit::dlt::wire::Block;
use serde_json::Value;

use crate::live::{Live, ledger, unix_time, wait_forward};
use crate::strict::Strict;
use crate::support::{Node, Signal, alone, bruit, output, wait_until};
use crate::syncing::embedded;
use crate::world::{extend, forge};

const ANY_PORT: &str = "--dlt=127.0.0.1:0";

#[test]
fn five_relays_sync_survive_a_kill_fill_a_gap_and_share_each_block_once() {
    let _alone = alone();
    let mut forge = forge();
    let blocks = extend(&mut forge, 100_000);
    let recent = &blocks[99_700..];
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [first_dir, late_dir] =
        [0, 1].map(|at| format!("--data-dir={}", dirs[at].path().display()));
    let mut log = BlockLog::open(&dirs[0].path().join("blocks"), 100_000).unwrap();
    blocks[..99_800].iter().for_each(|bytes| log.append(&Block::parse(bytes).unwrap()).unwrap());
    drop(log);

    let (upstream, address) = Live::listen(Strict::holding(recent));
    let first =
        Node::start(&[ANY_PORT, &first_dir, &format!("--dlt-seed=localhost:{}", address.port())]);
    wait_forward(&first, forge.head);
    let others = [(); 3].map(|()| first.join(&[ANY_PORT]));

    let from_first = format!("--dlt-seed={}", first.address("dlt"));
    let mut late = first.join(&[ANY_PORT, &late_dir, &from_first]);
    let second_segment = dirs[1].path().join("blocks/0000008193.index");
    wait_until("the late relay to be writing", || second_segment.exists());
    late.signal(Signal::SIGKILL);
    late.wait_exit();
    let kept = BlockLog::open(&dirs[1].path().join("blocks"), 100_000).unwrap().span().unwrap();
    assert!(*kept.start() == 1 && *kept.end() >= 8192, "{kept:?}");

    let (second_upstream, address) = Live::listen(Strict::holding(recent));
    let late = first.join(&[ANY_PORT, &late_dir, &from_first, &format!("--dlt-seed={address}")]);
    wait_forward(&late, forge.head);
    assert_eq!(late.metric("bruit_dlt_blocks_applied_total"), f64::from(100_000 - kept.end()));
    let newcomer = Live::dial(Strict::holding(&[]), late.address("dlt"));
    newcomer.wait_head(forge.head);
    assert_eq!(newcomer.node().status().position.span.earliest, 1);

    // From here on, blocks reach the three relays that have no upstream by gossip alone.
    others.iter().chain([&first, &late]).for_each(Node::wait_ready);
    let block = forge.block(&[]);
    second_upstream.node().learn(&block);
    upstream.node().produce(&block);
    others.iter().chain([&late]).for_each(|relay| wait_forward(relay, forge.head));
    let far = Live::dial(Strict::holding(&[block]), others[2].address("dlt"));

    for block in extend(&mut forge, 30) {
        upstream.node().learn(&block);
        second_upstream.node().learn(&block);
    }
    let block = forge.block(&[]);
    upstream.node().learn(&block);
    second_upstream.node().produce(&block);
    [&newcomer, &far].iter().for_each(|peer| peer.wait_head(forge.head));
    // Metrics come from a snapshot, which may be older than what the peers have seen.
    wait_until("the gap fill to be counted", || late.metric("bruit_dlt_gap_fills_total") >= 1.0);
    assert_eq!(second_upstream.node().heard(5115).len(), 1);

    // The largest block there can be enters at two relays at once.
    let mut reader = others[0].client();
    reader.subscribe(BLOCK_SUBJECT);
    reader.flush();
    let large = forge.block(&[transfer(forge.head, unix_time(), 1, 2_096_800)]);
    let large_id = forge.head;
    let last = forge.block(&[]);
    for block in [&large, &last] {
        [&upstream, &second_upstream].iter().for_each(|peer| peer.node().produce(block));
        let id = Block::parse(block).unwrap().id();
        far.wait_head(id);
        let heard = std::iter::repeat_with(|| reader.receive().payload);
        assert!(heard.take_while(|payload| payload != block).all(|payload| payload != large));
    }
    assert_eq!(far.node().pushed.iter().filter(|id| **id == large_id).count(), 1);

    let transaction = transfer(large_id, unix_time() + 600, 1, 0);
    wait_forward(&first, forge.head);
    far.node().send_transaction(&transaction);
    wait_until("the transaction to reach an upstream", || {
        upstream.node().heard.contains(&(5113, transaction.clone()))
    });
    for peer in [upstream, second_upstream, newcomer, far] {
        assert_eq!(peer.node().offences, [""; 0]);
    }
}

#[test]
fn a_relay_with_only_the_backbone_serves_the_history_and_passes_on_a_validators_blocks() {
    let (mut forge, dir) = (forge(), tempfile::tempdir().unwrap());
    let blocks = extend(&mut forge, 20_000);
    let mut upstream = Strict::holding(&blocks).started_from_snapshot();
    upstream.validators = Some(vec![forge.key()]);
    let (upstream, address) = Live::listen(upstream);
    let near = Node::start(&[ANY_PORT, &format!("--dlt-seed={address}")]);
    wait_forward(&near, forge.head);
    let far = near.join(&[ANY_PORT, &format!("--data-dir={}", dir.path().display())]);
    wait_until("the log to be filled", || ledger(&far).earliest == 1);

    let validator = Live::dial(Strict::holding(&blocks[..1]), far.address("dlt"));
    validator.wait_head(forge.head);
    for _ in 0..3 {
        validator.node().produce(&forge.block(&[]));
    }
    upstream.wait_head(forge.head);
    wait_forward(&far, forge.head);
    assert!([upstream, validator].iter().all(|peer| peer.node().offences.is_empty()));
    drop(far);
    assert_eq!(
        BlockLog::open(&dir.path().join("blocks"), 100_000).unwrap().span(),
        Some(1..=20_003)
    );
}

#[test]
fn a_client_cannot_put_a_block_on_the_backbone() {
    let node = Node::start(&[ANY_PORT]);
    let mut client = node.client();
    client.publish(BLOCK_SUBJECT, forge().block(&[]));
    assert!(format!("{:?}", client.read()).contains("Permissions Violation"));
    assert_eq!(ledger(&node).head, 0);
}

#[test]
fn a_program_brings_its_own_chain_and_pauses_and_resumes_it() {
    let mut config = bruit::Config::ephemeral();
    config.dlt.dlt = "127.0.0.1:0".parse().ok();
    let node = bruit::Node::builder(config).chain(*embedded().0).start().unwrap();
    let (ledger, mut forge) = (node.ledger().unwrap(), forge());
    let producer =
        Live::dial(Strict::holding(&extend(&mut forge, 10)), node.addresses().dlt.unwrap());
    wait_until("the first blocks", || ledger.status().head == 10);

    ledger.pause();
    extend(&mut forge, 5).iter().for_each(|block| producer.node().produce(block));
    wait_until("the blocks to be heard of", || ledger.status().peers[0].head == 15);
    assert_eq!((ledger.status().head, ledger.status().paused), (10, true));
    ledger.resume();
    wait_until("the gap to be filled", || ledger.status().head == 15);
    drop(node);
    ledger.pause();
}

#[test]
fn the_benchmark_syncs_serves_and_forwards_without_loss() {
    let _alone = alone();
    let arguments = ["bench", "dlt", "--blocks=500", "--seconds=0.3", "--rate=5000", "--json"];
    let report: Value = serde_json::from_str(&output(&mut bruit(&arguments))).unwrap();
    assert_eq!([&report["lost"], &report["duplicates"], &report["damaged"]], [0; 3]);
    for key in ["delivered", "sync_ratio", "serve_ratio", "transaction_ratio"] {
        assert!(report[key].as_f64().unwrap() > 0.0, "{key}");
    }
}
