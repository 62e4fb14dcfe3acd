use std::io::Write;
use std::sync::Arc;

use super::*;
use crate::settings::Invalid;

pub(super) const VIOLATION: &str = "-ERR 'Authorization Violation'\r\n";
const ANN: &str = "CONNECT {\"verbose\":false,\"user\":\"ann\",\"pass\":\"hunter2\"}\r\n";
const ROOT: &str = "CONNECT {\"verbose\":false,\"auth_token\":\"first\"}\r\n";

pub(super) fn load(users: &str) -> Result<Access, Invalid> {
    let [tokens, users] = ["\u{feff}first\r\n\r\n# old\r second \r\n", users].map(|text| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file
    });
    Access::load(&Config {
        client_token_file: Some(tokens.path().into()),
        client_users_file: Some(users.path().into()),
        ..Config::default()
    })
}

fn with_ann(rights: &str) -> Access {
    load(&format!("\u{feff}[[user]]\r\nname = 'ann'\r\npassword = 'hunter2'\r\n{rights}")).unwrap()
}

fn denied(what: &str, subject: &str) -> String {
    format!("-ERR 'Permissions Violation for {what} to \"{subject}\"'\r\n")
}

#[test]
fn only_a_listed_token_or_password_gets_in() {
    let mut rig = Rig::new(&Config::default(), with_ann(""));
    let cases = [
        (r#""auth_token":"first""#, true),
        (r#""auth_token":"second","user":"","pass":null"#, true),
        (r#""user":"second""#, true),
        (r#""user":"ann","pass":"hunter2""#, true),
        (r#""user":"ann","pass":"first""#, false),
        (r#""user":"annh","pass":"unter2""#, false),
        (r#""auth_token":"hunter2""#, false),
        (r##""auth_token":"# old""##, false),
        (r#""auth_token":"""#, false),
    ];
    for (login, is_right) in cases {
        let client = rig.connect(&format!("CONNECT {{\"verbose\":false,{login}}}\r\nPING\r\n"));
        assert_eq!(rig.read(client), if is_right { "PONG\r\n" } else { VIOLATION }, "{login}");
    }
    for early in ["PING\r\n", "SUB > 1\r\n", "PUB a 1000000\r\n"] {
        let client = rig.connect(early);
        assert_eq!(rig.read(client), VIOLATION);
    }
    let dawdler = rig.connect("CONN");
    rig.wait(Duration::from_secs(6));
    assert_eq!(rig.read(dawdler), "-ERR 'Authentication Timeout'\r\n");
}

#[test]
fn a_wildcard_reaches_no_further_than_the_users_permissions() {
    let rights = "publish = ['a.>']\ndeny_publish = ['a.x']\n\
                  subscribe = ['a.*', 'b.>']\ndeny_subscribe = ['*.secret']";
    let mut rig = Rig::new(&Config::default(), with_ann(rights));
    let (ann, root) = (rig.connect(ANN), rig.connect(ROOT));
    for pattern in [">", "a.>", "*.b", "a.b.c", "b", "a.secret"] {
        assert_eq!(rig.ask(ann, &format!("SUB {pattern} 1\r\n")), denied("Subscription", pattern));
    }
    assert_eq!(rig.ask(ann, "SUB a.* 1\r\nSUB b.*.> 2\r\n"), "");
    for subject in ["b.c.d", "a.x"] {
        assert_eq!(rig.ask(ann, &format!("PUB {subject} 0\r\n\r\n")), denied("Publish", subject));
    }
    rig.send(root, b"PUB a.secret 0\r\n\r\nPUB a.open 0\r\n\r\n");
    assert_eq!(rig.read(ann), "MSG a.open 1 0\r\n\r\n");
}

#[test]
fn a_quota_slows_all_of_a_users_connections_together_and_loses_nothing() {
    for quota in ["messages_per_second = 1000", "bytes_per_second = '4KB'"] {
        let mut rig = Rig::new(&Config::default(), with_ann(quota));
        rig.wait(Duration::from_secs(60));
        let flood = format!("{ANN}{}", "PUB a 4\r\nabcd\r\n".repeat(2500));
        let connections = [rig.connect(&flood), rig.connect(&flood)];
        rig.wait(Duration::from_secs(2));
        let published = rig.server.tally().traffic.published_messages;
        assert!((2990..=3010).contains(&published), "{published} with {quota}");
        rig.wait(Duration::from_millis(2100));
        assert_eq!(rig.server.tally().traffic.published_messages, 5000);
        assert!(connections.iter().all(|each| !rig.is_paused(*each) && !rig.is_closed(*each)));
    }
}

#[test]
fn a_reload_applies_to_the_clients_that_are_already_connected() {
    let mut rig = Rig::new(&Config::default(), with_ann(""));
    let ann = rig.connect(&format!("{ANN}SUB a.* 1\r\nSUB b.*.c 2\r\n"));
    let root = rig.connect(&format!("{ROOT}PUB a.x 0\r\n\r\n"));
    rig.read(ann);
    let narrower = with_ann("subscribe = ['a.>']\ndeny_subscribe = ['a.x']");
    rig.server.set_access(rig.now, &mut rig.host, Arc::new(narrower));
    rig.send(root, b"PUB a.x 0\r\n\r\nPUB b.x.c 0\r\n\r\nPUB a.y 0\r\n\r\n");
    assert_eq!(rig.read(ann), denied("Subscription", "b.*.c") + "MSG a.y 1 0\r\n\r\n");

    rig.server.set_access(
        rig.now,
        &mut rig.host,
        Arc::new(load("[[user]]\nname = 'bob'\npassword = 'x'").unwrap()),
    );
    assert_eq!(rig.read(ann), VIOLATION);
    assert!(rig.is_closed(ann) && !rig.is_closed(root));
}

#[test]
fn a_bad_users_file_is_refused_with_its_cause_and_without_its_passwords() {
    let user = "[[user]]\nname = 'ann'\n";
    let cases = [
        (format!("{user}password = hunter2"), "line 3"),
        (format!("{user}password = 22222"), "must be text"),
        (format!("{user}password = 'hunter2'\npublsh = []"), "publsh"),
        (format!("{user}password = 'hunter2'\npublish = ['a..b']"), "not a subject pattern"),
        (format!("{user}password = 'hunter2'\nbytes_per_second = 0"), "must be a size"),
        (format!("{user}password = 'hunter2'\n{user}password = 'hunter2'"), "twice"),
        (user.to_owned(), "needs a password"),
        ("# Nobody yet.".to_owned(), "no [[user]]"),
        (format!("default_user = 'bob'\n{user}"), "is not listed"),
        ("version = 2".to_owned(), "version 2"),
    ];
    for (text, cause) in cases {
        let error = load(&text).err().unwrap().to_string();
        assert!(
            error.contains(cause) && !error.contains("hunter2") && !error.contains("22222"),
            "{error}"
        );
    }
}

#[test]
fn a_port_off_loopback_needs_tls_and_credentials_unless_the_operator_says_otherwise() {
    for (address, is_local) in [("[::1]:1", true), ("0.0.0.0:1", false), ("[::]:1", false)] {
        let plain = Config { client: address.parse().ok(), ..Config::default() };
        let websocket = Config { client_websocket: address.parse().ok(), ..Config::default() };
        for open in [plain, websocket] {
            let guarded = Config { client_token_file: Some("t".into()), ..open.clone() };
            let anonymous = Config { client_anonymous: true, ..open.clone() };
            let unsealed = Config { client_plaintext: true, ..open };
            for config in [&guarded, &anonymous, &unsealed] {
                assert_eq!(config.validate().is_ok(), is_local, "{address}");
            }
            let (client_tls_cert, client_tls_key) = (Some("c".into()), Some("k".into()));
            assert_eq!(Config { client_tls_cert, client_tls_key, ..guarded }.validate(), Ok(()));
            assert_eq!(Config { client_plaintext: true, ..anonymous }.validate(), Ok(()));
        }
    }
}
