//! The `.deb`, the image and the StatefulSet. Nothing that they install outlasts the test.

use std::path::Path;
use std::process::Command;

use crate::support::{self, BRUIT, Host, Network, Node, output};
use crate::{new_key, save};

/// A host, and for it a shell with mounts of its own, in which `$BUILD` packages the binary under test.
fn confined(scratch: &Path, programs: &[&str], script: &str) -> Option<(Host, Command)> {
    let host = Network::create()?.host();
    programs.iter().try_for_each(|name| support::program(name).map(drop))?;
    let mut shell = support::command(support::program("unshare")?);
    shell.args(["--mount", "bash", "-euo", "pipefail", "-c"]);
    shell.arg(format!("mount -t tmpfs none $OUTPUT; cd $OUTPUT\n{script}"));
    shell.env("BUILD", concat!(env!("CARGO_MANIFEST_DIR"), "/tools/package/build"));
    shell.env("BINARY", BRUIT).env("OUTPUT", scratch);
    Some((host, shell))
}

#[test]
fn the_deb_installs_verifies_runs_as_its_user_and_leaves_keys_behind_when_purged() {
    const SCRIPT: &str = r#"
        set -x
        deb=$(DPKG_DEB_COMPRESSOR_TYPE=none $BUILD deb)
        # The host's files stay as they are, and its service manager is out of reach.
        for tree in etc usr var; do
            mkdir $tree work-$tree
            mount -t overlay none -o lowerdir=/$tree,upperdir=$PWD/$tree,workdir=$PWD/work-$tree /$tree
        done
        mount -t tmpfs none /run
        dpkg --install --no-triggers "$deb" >&2
        cd /
        test -z "$(systemd-analyze verify bruit.service 2>&1)"
        install -D -t /etc/systemd/system/bruit.service.d /usr/share/doc/bruit/examples/xdp.conf -m 644
        test -z "$(systemd-analyze verify bruit.service 2>&1)"
        bash -n /usr/share/bash-completion/completions/bruit

        (umask 027; /usr/bin/bruit keygen >/etc/bruit/cluster.key)
        echo 'key_file = "cluster.key"' >>/etc/bruit/bruit.toml
        dpkg --install --no-triggers "$deb" >&2
        as_service="setpriv --reuid=bruit --regid=bruit --clear-groups --no-new-privs /usr/bin/bruit"
        $as_service config check /etc/bruit/bruit.toml | grep cluster.key >&2
        $as_service bench --seconds=0.3 --rate=2000 --json

        dpkg --purge --no-triggers bruit >&2
        test -e /etc/bruit/cluster.key -a ! -e /usr/bin/bruit -a ! -e /etc/bruit/bruit.toml
    "#;
    let scratch = tempfile::tempdir().unwrap();
    let needs = ["dpkg-shlibdeps", "systemd-analyze", "systemd-sysusers", "setpriv"];
    let Some((host, mut shell)) = confined(scratch.path(), &needs, SCRIPT) else { return };
    let _turn = support::alone();
    let report: serde_json::Value =
        serde_json::from_str(&host.enter(|| output(&mut shell))).unwrap();
    assert!(report["delivered"].as_u64() > Some(0) && report["lost"] == 0, "{report}");
}

#[test]
fn the_image_runs_a_node_as_its_own_user_with_nothing_but_its_libraries() {
    const SCRIPT: &str = r#"
        set -x
        export CONTAINERS_STORAGE_CONF=$PWD/storage.conf BUILDAH_ISOLATION=chroot
        printf '[storage]\ndriver="vfs"\ngraphroot="%s"\nrunroot="%s"\n' $PWD/graph $PWD/run >storage.conf
        mount -t tmpfs none /var/lib
        container=$(buildah from --pull-never "$($BUILD image)")
        inside="buildah run --network=host $container bruit"
        $inside run --shards=1 --seed=localhost:7740 2>log &
        trap 'kill $!; wait; cat log >&2' EXIT
        for try in $(seq 300); do $inside status --json >status && grep -q '"ready": *true' status && break; sleep 0.2; done
        stat --format=%u "$(buildah mount $container)/var/lib/bruit/node.key"
        grep -q '"ready": *true' status
    "#;
    let scratch = tempfile::tempdir().unwrap();
    let Some((host, mut shell)) = confined(scratch.path(), &["buildah"], SCRIPT) else { return };
    assert_eq!(host.enter(|| output(&mut shell)), "65532\n");
}

#[test]
fn the_first_pod_of_the_stateful_set_is_ready_before_the_others_have_names() {
    let manifest = include_str!("../../tools/package/kubernetes.yaml");
    assert!(manifest.contains(concat!("bruit:", env!("CARGO_PKG_VERSION"), "\n")));
    let variables = manifest.lines().filter_map(|line| {
        line.trim().strip_prefix("- {name: ")?.strip_suffix("\"}")?.split_once(", value: \"")
    });
    let (scratch, secrets) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    save(&secrets, "cluster.key", &new_key());
    save(&secrets, "token", "0123456789abcdef0123456789abcdef\n");
    let script = "echo 127.0.0.1 bruit-0.bruit-peers >hosts; mount --bind hosts /etc/hosts
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=bruit -addext subjectAltName=DNS:bruit \
            -out $BRUIT_CLIENT_TLS_CERT -keyout $BRUIT_CLIENT_TLS_KEY 2>/dev/null
        exec $BINARY run --join-wait=200ms --log-format=text";
    let Some((host, mut pod)) = confined(scratch.path(), &["openssl"], script) else { return };
    let settings = output(&mut support::bruit(&["config"]));
    for (name, value) in variables {
        let setting = name.trim_start_matches("BRUIT_").to_lowercase();
        assert!(settings.contains(&format!("# {setting} = ")), "{name} is no setting");
        pod.env(name, value.replace("/etc/bruit", secrets.path().to_str().unwrap()));
    }
    Node::spawn(Some(&host), &mut pod).wait_ready();
}
