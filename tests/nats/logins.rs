//! Certificates as the usual tools write them, and each way to log in over TLS.

use std::process::Command;

use tempfile::TempDir;

use crate::clients::{in_project, installed};
use crate::command_line::{assert_fails, run};
use crate::support::{Node, Signal, bruit, command, output, program};

const USERS: &str = r#"
[[user]]
name = "mapped"
certificate = "mapped@example.com"
publish = ["mapped"]

[[user]]
name = "hashed"
password = "$2b$04$abcdefghijklmnopqrstuuV3duMsC0HpUex6N9qapiuOHHWkwRXVm"
publish = ["hashed"]

[[user]]
name = "keyed"
nkey = "UAUGTH3BRLRKG3DM7TBCWEZIMZ6QYZUY56X4CAJPJG4USO2FAG34RMLK"
publish = ["keyed"]
"#;
const SEED: &str = "SUAJRKT74RDST7UKBZIWGPX3SS3MWGKAQOBMEN7QBIQSJ3LI2YNIU6KLII";

/// A root, an intermediate, a server's certificate under that, and two clients' under the root.
struct Authority(TempDir);

impl Authority {
    fn create() -> Option<Self> {
        program("openssl")?;
        let authority = Self(TempDir::new().unwrap());
        let leaf = "-addext basicConstraints=CA:FALSE -addext subjectAltName";
        authority.issue("root", "-addext subjectAltName=IP:127.0.0.1");
        authority.issue("middle", "-CA root.crt -CAkey root.key");
        authority.issue("leaf", &format!("-CA middle.crt -CAkey middle.key {leaf}=IP:127.0.0.1"));
        for name in ["mapped", "stranger"] {
            authority.issue(
                name,
                &format!("-CA root.crt -CAkey root.key {leaf}=email:{name}@example.com"),
            );
        }
        Some(authority)
    }

    fn issue(&self, name: &str, more: &str) {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        self.openssl(&format!(
            "req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
        ));
    }

    fn openssl(&self, arguments: &str) {
        output(command("openssl").args(arguments.split(' ')).current_dir(&self.0));
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn save(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), content).unwrap();
    }

    fn bruit(&self, arguments: &str) -> Command {
        let mut command = bruit(&Vec::from_iter(arguments.split(' ')));
        command.current_dir(&self.0).env_remove("SSL_CERT_FILE").env_remove("SSL_CERT_DIR");
        command
    }

    fn node(&self, flags: &str) -> Node {
        let flags = bruit::bench::process::with_free_ports(&Vec::from_iter(flags.split(' ')));
        Node::spawn(None, self.bruit("run").args(flags))
    }

    fn publish(&self, node: &Node, flags: &str) -> Command {
        self.bruit(&format!("pub a x --server=tls://{} {flags}", node.address("client")))
    }
}

#[test]
fn a_chain_loads_whole_however_its_files_were_joined_or_not_at_all() {
    let Some(files) = Authority::create() else { return };
    let (leaf, middle) = (files.read("leaf.crt"), files.read("middle.crt"));
    let whole = format!("{leaf}{middle}");
    let wide = format!("\u{feff}{whole}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let ways = [
        format!("{}{middle}", leaf.trim_end()).into_bytes(),
        format!("\u{feff}{leaf}\u{feff}{middle}").replace('\n', "\r\n").into(),
        whole.replace('\n', "\n    ").into(),
        format!("subject=CN = leaf\n{}{whole}", files.read("leaf.key")).into(),
        wide,
    ];
    let flags = "--client-tls-cert=chain --client-tls-key=leaf.key";
    for saved in ways {
        files.save("chain", saved);
        output(&mut files.publish(&files.node(flags), "--tls-ca=root.crt"));
    }
    let node = files.node(flags);
    let wrongs = [
        (whole[..whole.len() - 30].to_owned(), "END line is missing"),
        (format!("{leaf}{}", &middle[3..]), "END line is missing"),
        (format!("{leaf}{}", middle.replacen("MII", "", 1)), "damaged in certificate 2"),
        (format!("{middle}{leaf}"), "must come first"),
        (middle.clone(), "is not the key of that certificate"),
        (String::new(), "holds no certificate"),
    ];
    for (saved, cause) in wrongs {
        files.save("chain", saved);
        assert_fails(run(files.bruit(&format!("run {flags}")), b""), 2, cause);
    }
    node.signal(Signal::SIGHUP);
    node.wait_log("holds no certificate");
    output(&mut files.publish(&node, "--tls-ca=root.crt"));

    files.openssl("pkey -in leaf.key -aes128 -passout pass:secret -out locked.key");
    let locked = files.bruit("run --client-tls-cert=leaf.crt --client-tls-key=locked.key");
    assert_fails(run(locked, b""), 2, "locked.key holds a key under a passphrase");
}

#[test]
fn a_self_signed_certificate_can_be_trusted_and_a_version_1_certificate_is_served() {
    let Some(files) = Authority::create() else { return };
    let node = files.node("--client-tls-cert=root.crt --client-tls-key=root.key");
    output(&mut files.publish(&node, "--tls-ca=root.crt"));
    output(files.publish(&node, "--tls").env("SSL_CERT_FILE", "root.crt"));
    assert_fails(run(files.publish(&node, "--tls-ca=middle.crt"), b""), 1, "is not trusted");
    let elsewhere =
        format!("pub a x --tls-ca=root.crt -s localhost:{}", node.address("client").port());
    assert_fails(run(files.bruit(&elsewhere), b""), 1, "not valid for name");

    files.openssl("req -new -key leaf.key -subj /CN=old -out old.csr");
    files.openssl("x509 -req -in old.csr -CA root.crt -CAkey root.key -days 2 -out old.crt");
    let node =
        files.node("--client-tls-cert=old.crt --client-tls-key=leaf.key --client-tls-first=true");
    files.openssl(&format!(
        "s_client -verify_return_error -CAfile root.crt -connect {}",
        node.address("client")
    ));
    // Later releases of OpenSSL write version 3, which then lacks the name.
    assert_fails(run(files.publish(&node, "--tls-ca=root.crt --tls-first"), b""), 1, "certificate");
}

#[test]
fn nats_js_and_the_commands_log_in_by_certificate_hash_and_nkey() {
    let Some(files) = Authority::create() else { return };
    files.save("users", USERS);
    let node = files.node(
        "--client-tls-cert=root.crt --client-tls-key=root.key --client-tls-ca=root.crt \
         --client-tls-first=true --client-users-file=users --client-websocket=127.0.0.1:0",
    );
    let over_wss = |login: &str, rest: &str| {
        let server = format!("--server=wss://{login}{}", node.address("websocket"));
        run(files.bruit(&format!("pub {server} --tls-ca=root.crt {rest}")), b"")
    };
    let shown = "--tls-cert=mapped.crt --tls-key=mapped.key";
    assert_eq!(over_wss("", &format!("mapped x {shown}")), (0, String::new()));
    assert_eq!(over_wss("hashed:hunter2@", &format!("hashed x {shown}")), (0, String::new()));
    assert_fails(over_wss("", &format!("hashed x {shown}")), 1, "Permissions Violation");
    assert!(node.wait_log("refused a client's command").contains("user=mapped"));
    assert_fails(over_wss("hashed:hunter2@", "hashed x"), 1, "requires a client certificate");
    node.wait_log("it showed no certificate");

    let Some(packages) = installed("target/clients/node_modules") else { return };
    let Some(nodejs) = program("node") else { return };
    let mut script = command(nodejs);
    script
        .arg(in_project("tools/clients/logins.js"))
        .env("NODE_PATH", packages)
        .arg(files.0.path());
    output(script.args([&node.address("client").to_string(), SEED]));
    assert!(!node.log().contains("hunter2"));
}
