//! Seeing who is connected.

use serde_json::{Value, json};

use crate::support::{Client, Node, bruit, output, wait_until};

fn get(node: &Node, path: &str) -> Value {
    serde_json::from_str(&node.get(path).1).unwrap()
}

#[test]
fn clients_and_their_subscriptions_are_listed_without_secrets() {
    let users = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&users, "[[user]]\nname = 'ann'\npassword = 'hunter2'").unwrap();
    let node = Node::start(&["--client-users-file", users.path().to_str().unwrap()]);
    let [mut shop, mut till] = ["shop\u{1b}[2J", "till"].map(|name| {
        let mut client = Client::open(node.connect("client"));
        let options = json!({"verbose": false, "user": "ann", "pass": "hunter2", "name": name});
        client.send(format!("CONNECT {options}\r\n"));
        client
    });
    till.send(String::from_iter((0..3000).map(|sid| format!("SUB idle.{sid} s{sid}\r\n"))));
    till.subscribe("orders.*");
    shop.publish("orders.new", "kettle");
    till.receive();

    let varz = get(&node, "/varz");
    let totals = ["connections", "subscriptions", "in_msgs", "out_bytes"].map(|name| &varz[name]);
    assert_eq!(totals, [2, 3001, 1, 6]);
    let connz = get(&node, "/connz?sort=subs&limit=1&subs=1");
    let first = &connz["connections"][0];
    assert_eq!([&connz["total"], &connz["num_connections"], &first["out_msgs"]], [2, 1, 1]);
    assert_eq!([&first["name"], &first["authorized_user"]], ["till", "ann"]);
    assert_eq!([&first["cid"], &first["ip"]], [&till.info["client_id"], &till.info["client_ip"]]);
    let found = json!([{"subject": "orders.*", "sid": "1", "msgs": 1, "cid": first["cid"]}]);
    assert_eq!(get(&node, "/subsz?subs=1&test=orders.old")["subscriptions_list"], found);
    assert_eq!(get(&node, "/subsz?subs=1")["total"], 3001);
    assert_eq!(node.get("/connz?sort=colour").0, 400);

    let clients = |flags: &[&str]| {
        output(bruit(&["clients", &format!("--admin={}", node.address("admin"))]).args(flags))
    };
    let table = clients(&[]);
    assert!(table.lines().count() == 3 && table.contains("shop\\u{1b}[2J"), "{table}");
    wait_until("a rate", || {
        shop.publish("orders.new", "kettle");
        let all: Value = serde_json::from_str(&clients(&["--json"])).unwrap();
        all[0]["per_second"]["in_msgs"].as_u64() > Some(0)
    });
    assert!(!(clients(&["--json"]) + &node.get("/varz").1).contains("hunter2"));
}

#[test]
fn off_loopback_clients_are_shown_only_if_the_operator_asks() {
    for (flag, status) in [("--admin-clients=false", 403), ("--admin-clients=true", 200)] {
        let node = Node::start(&["--admin=0.0.0.0:0", flag]);
        assert_eq!(["/varz", "/connz", "/subsz"].map(|path| node.get(path).0), [status; 3]);
    }
}
