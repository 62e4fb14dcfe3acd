//! What the port does that needs real sockets, several shards or signals.

use crate::support::nats::Reply;
use crate::support::{Client, Node, Signal, alone, cluster, wait_until};
use crate::{Secrets, borrowed};

fn error(text: &str) -> Reply {
    Reply::Line(format!("-ERR '{text}'"))
}

#[test]
fn every_client_of_a_node_hears_every_other_in_order() {
    for io in ["--io=auto", "--io=epoll"] {
        let node = Node::start(&[io]);
        let mut clients: Vec<_> = (0..4).map(|_| node.client()).collect();
        clients.iter_mut().for_each(|client| _ = client.subscribe("from.*"));
        for (name, client) in clients.iter_mut().enumerate() {
            (0..200).for_each(|number| client.publish(&format!("from.{name}"), [number]));
        }
        for client in &mut clients {
            let mut next = [0; 4];
            for _ in 0..800 {
                let message = client.receive();
                let next = &mut next[message.subject["from.".len()..].parse::<usize>().unwrap()];
                assert_eq!(message.payload, [*next]);
                *next += 1;
            }
        }
    }
}

#[test]
fn a_stuck_subscriber_is_cut_off_and_another_gets_everything() {
    let _turn = alone();
    let node = Node::start(&["--client-max-pending=4MiB"]);
    let (mut stuck, mut client) = (node.client(), node.client());
    stuck.subscribe("a");
    client.subscribe("a");
    let payload = vec![7; 256 << 10];
    wait_until("the stuck subscriber to be cut off", || {
        for _ in 0..8 {
            client.publish("a", &payload);
            assert!(client.receive().payload == payload);
        }
        node.metric("bruit_client_closes_total{reason=\"slow_consumer\"}") == 1.0
    });
    node.wait_log("Slow Consumer");
    let last = std::iter::repeat_with(|| stuck.read()).find(|it| !matches!(it, Reply::Message(_)));
    assert_eq!(last, Some(Reply::Closed));
}

#[test]
fn what_a_draining_node_confirms_after_its_notice_still_reaches_the_cluster() {
    let _turn = alone();
    let mut nodes = cluster(2, &["--client-lame-duck=60s", "--drain-timeout=90s"]);
    let (mut publisher, mut subscriber) = (nodes[0].client(), nodes[1].client());
    subscriber.subscribe("a");
    nodes[0].signal(Signal::SIGTERM);
    assert!(matches!(publisher.read(), Reply::Line(info) if info.contains("\"ldm\":true")));
    publisher
        .send((0..20_000).map(|number| format!("PUB a 5\r\n{number:05}\r\n")).collect::<String>());
    publisher.flush();
    drop(publisher);
    assert!(nodes[0].wait_exit().success());
    for number in 0..20_000 {
        assert_eq!(subscriber.receive().payload, format!("{number:05}").as_bytes());
    }
}

#[test]
fn a_reload_swaps_tokens_and_closes_the_clients_of_the_old_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "old\n").unwrap();
    let node = Node::start(&["--client-token-file", file.path().to_str().unwrap()]);
    let log_in = |token: &str| {
        let mut client = Client::open(node.connect("client"));
        client.send(format!("CONNECT {{\"auth_token\":\"{token}\"}}\r\n"));
        (client.read() == Reply::Line("+OK".to_owned())).then_some(client)
    };
    let veterans = [log_in("old"), log_in("old")];
    assert!(log_in("new").is_none());

    std::fs::write(&file, "new\n").unwrap();
    node.signal(Signal::SIGHUP);
    for veteran in veterans {
        assert_eq!(veteran.unwrap().read(), error("Authorization Violation"));
    }
    wait_until("the new token to work", || log_in("new").is_some() && log_in("old").is_none());
}

#[test]
fn a_port_with_tls_takes_no_credentials_in_plain_text() {
    let Some(secrets) = Secrets::create() else { return };
    let node = Node::start(&borrowed(&secrets.flags()));
    let mut client = Client::open(node.connect("client"));
    assert_eq!(client.info["tls_required"], true);
    client.send(format!("CONNECT {{\"auth_token\":\"{}\"}}\r\n", crate::TOKEN));
    assert_eq!(
        [client.read(), client.read()],
        [error("Secure Connection - TLS Required"), Reply::Closed]
    );
}
