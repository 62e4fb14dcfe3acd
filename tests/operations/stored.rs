//! What a release stored opens whole. `stored/0.1.0` was written by that release, and the expected
//! values are what its `bruit status` said. Its keys guard nothing.

use bruit::dlt::log::BlockLog;

use crate::support::nats::Reply;
use crate::support::{Client, Network, Signal, command, output, wait_until};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operations/stored/0.1.0");

#[test]
fn the_data_directory_key_file_and_users_of_0_1_0_open_whole_and_survive_a_restart() {
    let Some(network) = Network::create() else { return };
    let (host, home) = (network.host(), tempfile::tempdir().unwrap());
    output(command("cp").args(["-r", &format!("{STORED}/.")]).arg(home.path()));
    let _contact = host.node(&["--dht=127.0.0.2:6881", "--shards=1"]);
    let flags = [
        format!("--data-dir={}", home.path().display()),
        format!("--key-file={STORED}/cluster.key"),
        format!("--client-users-file={STORED}/users.toml"),
    ];
    let ports = ["--dht=127.0.0.1:6881", "--dlt=127.0.0.1:0", "--shards=1"];
    for _ in 0..2 {
        let mut node = host.node(&[flags.each_ref().map(String::as_str), ports].concat());
        let services = || node.status()["shards"][0]["services"].take();
        // It has no bootstrap node, so only the stored contact can fill its table.
        wait_until("the stored contact and blocks", || {
            services()["dht"]["tables"][0]["contacts"] == 1 && services()["dlt"]["head"] == 12
        });
        let (status, services) = (node.status(), services());
        assert_eq!(status["node"], "6486d2884b92ef1e6c8893a4f94110af");
        assert_eq!(status["keys"][0]["id"], "694e1d7f8478e77c");
        let (dht, ledger) = (&services["dht"], &services["dlt"]);
        assert_eq!(dht["tables"][0]["id"], "7c5ddca85e7ecd25c8b87a84ab6eda28b85d7f55");
        assert_eq!(dht["id2"], "c159ba1bbd6335a0f92a07dc864457c9857b0b781a5a102746d2dbde7ab68b77");
        assert_eq!(ledger["earliest"], 1);
        assert_eq!(ledger["head_id"], "0000000c97a04c62dd718101a9a081a4cc4bffc3");

        let mut client = Client::open(node.connect("client"));
        client.send("CONNECT {\"user\":\"shop\",\"pass\":\"kT4s9vXq2mLw\",\"verbose\":false}\r\n");
        client.publish("orders.new", "allowed");
        client.flush();
        client.publish("stock.new", "denied");
        assert!(matches!(client.read(), Reply::Line(line) if line.contains("Permissions")));
        drop(client);
        node.signal(Signal::SIGTERM);
        node.wait_exit();
    }
    let (mut log, mut blocks) = (BlockLog::open(&home.path().join("blocks"), 100).unwrap(), vec![]);
    assert_eq!(log.read(1..=12, usize::MAX, &mut blocks).unwrap(), 12);
    assert!(blocks == std::fs::read(format!("{STORED}/blocks/0000000001.blocks")).unwrap());
}
