//! `bruit ban` and `bruit unban`.

use std::os::unix::fs::PermissionsExt;

use crate::support::{self, BRUIT, Node, Signal, bruit, output, wait_until};
use crate::{STRANGER, at, refusal, status};

#[test]
fn a_banned_neighbour_stays_out_until_the_ban_is_lifted() {
    let flags = ["--lanes=2", "--join-wait=200ms"];
    let node = Node::start(&flags);
    let peer = node.join(&flags);
    wait_until("both lanes", || node.links().len() == 2);
    let id = status(&peer).node.to_string();

    let answer = output(&mut at(&node, &["ban", &id[..8].to_uppercase()]));
    assert_eq!(answer, format!("banned {id} until the node stops\n"));
    let refusals = r#"bruit_link_drops_total{reason="forbidden"}"#;
    wait_until("the peer to be turned away", || node.metric(refusals) > 0.0 && !peer.is_ready());
    assert!(node.links().is_empty());
    assert_eq!(node.metric(r#"bruit_neighbor_downs_total{reason="banned"}"#), 2.0);
    assert!(output(&mut at(&node, &["status"])).contains(&id));

    assert_eq!(output(&mut at(&node, &["unban", &id[..8]])), format!("unbanned {id}\n"));
    peer.wait_ready();
    assert_eq!(refusal(&mut at(&node, &["unban", &id])), (1, format!("{id} is not banned")));

    assert_eq!(
        output(&mut at(&node, &["ban", "127.0.0.1", "--for=1s"])),
        "banned 127.0.0.1 for 1s\n"
    );
    wait_until("the ban to bite", || {
        node.metric(r#"bruit_neighbor_downs_total{reason="banned"}"#) > 2.0
    });
    wait_until("the ban to run out", || status(&node).bans.is_empty() && node.links().len() == 2);
}

#[test]
fn a_socket_file_is_owner_only_and_replaces_a_dead_one_but_nothing_else() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("control");
    let flag = format!("--control={}", path.display());
    let another =
        || refusal(bruit(&["run"]).args(bruit::bench::process::with_free_ports(&[&flag])));

    std::fs::write(&path, "precious").unwrap();
    assert_eq!(another().0, 1);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "precious");
    std::fs::remove_file(&path).unwrap();

    let mut killed = Node::start(&[&flag]);
    assert_eq!(another().0, 1);
    killed.signal(Signal::SIGKILL);
    killed.wait_exit();
    let _node = Node::start(&[&flag, "--admin=off"]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(output(&mut bruit(&["ban", "127.0.0.9", &flag])).starts_with("banned 127.0.0.9"));
}

#[test]
fn another_user_cannot_ban() {
    if !nix::unistd::geteuid().is_root() {
        return support::skip("root, to become another user");
    }
    let Some(setpriv) = support::program("setpriv") else { return };
    let node = Node::start(&["--shards=1"]);
    let mut stranger = support::command(setpriv);
    // The binary may lie below a directory that only root can enter.
    let binary = std::path::Path::new(BRUIT);
    stranger.current_dir(binary.parent().unwrap());
    stranger.args(["--reuid", STRANGER, "--regid", STRANGER, "--clear-groups", "./bruit", "ban"]);
    stranger.args(["127.0.0.9", &format!("--admin={}", node.address("admin"))]);
    let complaint = "only the user that runs the node, and root, may do that".to_owned();
    assert_eq!(refusal(&mut stranger), (1, complaint));
    assert!(status(&node).bans.is_empty());
}
