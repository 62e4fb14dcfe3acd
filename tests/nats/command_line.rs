//! `bruit pub`, `bruit sub` and `bruit bench client`.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{ChildStderr, Command, Stdio};

use crate::support::{
    BRUIT, Node, Process, Signal, alone, bruit, command, output, program, wait_for, wait_until,
};
use crate::{Secrets, borrowed};

fn at(node: &Node, arguments: &[&str]) -> Command {
    let mut command = bruit(arguments);
    command.arg(format!("--server={}", node.address("client")));
    command
}

/// Runs a command with `input` on stdin, and returns its exit status and stderr.
pub fn run(mut command: Command, input: &[u8]) -> (i32, String) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).unwrap();
    file.rewind().unwrap();
    let outcome = command.stdin(file).output().unwrap();
    (outcome.status.code().unwrap(), String::from_utf8(outcome.stderr).unwrap())
}

#[track_caller]
pub fn assert_fails(outcome: (i32, String), status: i32, cause: &str) {
    assert!(outcome.0 == status && outcome.1.contains(cause), "{outcome:?}");
    assert_eq!(outcome.1.lines().count(), 1, "{outcome:?}");
}

/// A `bruit sub` that has said that it is subscribed.
struct Sub {
    process: Process,
    stderr: BufReader<ChildStderr>,
}

impl Sub {
    fn start(mut command: Command) -> Self {
        let mut process =
            Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped())).unwrap();
        let mut stderr = BufReader::new(process.0.stderr.take().unwrap());
        let mut line = String::new();
        stderr.read_line(&mut line).unwrap();
        assert!(line.contains("subscribed"), "{line}");
        Self { process, stderr }
    }

    /// Its exit status, what it printed, and the rest of its stderr.
    fn finish(mut self) -> (i32, Vec<u8>, String) {
        let stdout = self.process.0.stdout.take();
        let reader = std::thread::spawn(|| {
            let mut printed = Vec::new();
            stdout.map(|mut pipe| pipe.read_to_end(&mut printed).unwrap());
            printed
        });
        let status = wait_for("bruit sub to end", || self.process.exit_status());
        let stderr = std::io::read_to_string(self.stderr).unwrap();
        (status.code().unwrap(), reader.join().unwrap(), stderr)
    }
}

#[test]
fn each_line_is_a_message_however_the_file_was_saved() {
    let node = Node::start(&[]);
    let saved = "\u{feff}one\r\n\r\n\u{1b}[2J\ttwo\r\nlast";
    let cases = [
        (&["pub", "a"][..], "one\n\n\u{1b}[2J\ttwo\nlast", "one\n\n\u{1b}[2J\ttwo\nlast\n"),
        (&["pub", "a"], saved, "one\n\n\u{1b}[2J\ttwo\nlast\n"),
        (&["pub", "a", "--raw"], saved, &format!("{saved}\n")),
    ];
    for (arguments, input, printed) in cases {
        let sub = Sub::start(at(&node, &["sub", "*", "--count=4"]));
        assert_eq!(run(at(&node, arguments), input.as_bytes()), (0, String::new()));
        assert_eq!(sub.finish(), (0, printed.into(), String::new()));
    }
}

#[test]
fn a_terminal_gets_control_characters_escaped() {
    let Some(script) = program("script") else { return };
    let node = Node::start(&[]);
    let sub = format!("'{BRUIT}' sub a --count=1 --server={}", node.address("client"));
    let mut terminal = command(script);
    terminal.args(["--quiet", "--command", &sub, "/dev/null"]);
    let mut terminal =
        Process::spawn(terminal.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();
    let mut screen = BufReader::new(terminal.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(screen.next().unwrap().contains("subscribed"));
    output(&mut at(&node, &["pub", "a", "\u{1b}[2Jé\n"]));
    assert_eq!(screen.next().unwrap(), "\\u{1b}[2Jé\\n");
}

#[test]
fn a_file_far_larger_than_the_allowance_reaches_a_slower_subscriber_whole() {
    let _turn = alone();
    // The stall time is long so that a busy machine cannot exhaust it.
    let flags =
        ["--client-max-pending=8MiB", "--client-stall-time=30s", "--client-stall-rate=1KiB"];
    let node = Node::start(&flags);
    let text: String = (0..100_000).map(|number| format!("{number:0400}\n")).collect();
    let sub = Sub::start(at(&node, &["sub", "a", "--count=100000"]));
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| run(at(&node, &["pub", "a"]), text.as_bytes()));
        wait_until("the subscriber to fall behind", || {
            node.metric("bruit_queue_depth{queue=\"client_pending_bytes\"}") > f64::from(4 << 20)
        });
        let (status, printed, stderr) = sub.finish();
        assert!(status == 0 && printed == text.as_bytes(), "{stderr}");
        assert_eq!(publisher.join().unwrap(), (0, String::new()));
    });
}

#[test]
fn a_line_over_the_limit_stops_pub_after_the_lines_before_it() {
    let node = Node::start(&["--broadcast=flood"]);
    let sub = Sub::start(at(&node, &["sub", "a", "--count=2"]));
    let most = "x".repeat(60 << 10);
    let outcome = run(at(&node, &["pub", "a"]), format!("a\n{most}\n{most}x\nb\n").as_bytes());
    assert_fails(outcome, 1, "confirmed 2 lines: line 3 is over the server's limit of 61440 bytes");
    assert!(sub.finish().1 == format!("a\n{most}\n").as_bytes());
}

#[test]
fn pub_and_sub_say_why_they_fail() {
    let mut node = Node::start(&[]);
    assert_fails(run(at(&node, &["pub", "a.*", "x"]), b""), 2, "without wildcards");
    assert_fails(run(at(&node, &["sub", "a b"]), b""), 2, "not a subject pattern");
    assert_fails(run(at(&node, &["pub", "$BRUIT.gap"]), b"x\n"), 1, "Permissions Violation");
    assert_fails(
        run(at(&node, &["pub", "a", "x", "--tls-ca=/dev/null"]), b""),
        2,
        "no certificate",
    );

    let sub = Sub::start(at(&node, &["sub", "a"]));
    node.signal(Signal::SIGTERM);
    assert!(node.wait_exit().success());
    let (status, _, stderr) = sub.finish();
    assert_fails((status, stderr), 1, "closed the connection");
}

#[test]
fn sub_ends_quietly_when_its_reader_has_gone() {
    let node = Node::start(&[]);
    let mut sub = Sub::start(at(&node, &["sub", "a"]));
    sub.process.0.stdout = None;
    // Another test's child may hold a copy of the pipe for a moment, between fork and exec.
    wait_until("bruit sub to notice", || {
        output(&mut at(&node, &["pub", "a", "x"]));
        sub.process.exit_status().is_some()
    });
    assert_eq!(sub.finish(), (0, Vec::new(), String::new()));
}

#[test]
fn sub_reports_gaps_on_stderr_only() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("--server={}", listener.local_addr().unwrap());
    let mock = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"INFO {}\r\n").unwrap();
        let lines = BufReader::new(stream.try_clone().unwrap()).lines().map(Result::unwrap);
        lines
            .filter(|line| line == "PING")
            .take(3)
            .for_each(|_| stream.write_all(b"PONG\r\n").unwrap());
        stream
    });
    let sub = Sub::start(bruit(&["sub", "a", "--count=1", &server]));
    let mut stream = mock.join().unwrap();
    stream.write_all(b"MSG $BRUIT.gap 1 12\r\n{\"missed\":3}\r\nMSG a 2 1\r\nx\r\n").unwrap();
    assert_eq!(sub.finish(), (0, b"x\n".into(), "bruit: gap: {\"missed\":3}\n".into()));
}

#[test]
fn pub_and_sub_log_in_over_tls_and_never_fall_back_to_plain_text() {
    let [Some(secrets), Some(others)] = [Secrets::create(), Secrets::create()] else { return };
    let (node, plain) = (Node::start(&borrowed(&secrets.flags())), Node::start(&[]));
    let [trust, distrust] = [&secrets, &others].map(|it| format!("--tls-ca={}", it.path("cert")));
    let token = format!("--token-file={}", secrets.path("token"));

    let text = format!("{}\n", "x".repeat(1 << 20)).repeat(3);
    let sub = Sub::start(at(&node, &["sub", "a", "--count=3", &trust, &token]));
    assert_eq!(run(at(&node, &["pub", "a", &trust, &token]), text.as_bytes()), (0, String::new()));
    assert!(sub.finish().1 == text.as_bytes());

    assert_fails(run(at(&node, &["pub", "a", &token]), b""), 1, "requires TLS");
    assert_fails(run(at(&node, &["pub", "a", &trust]), b""), 1, "Authorization Violation");
    assert_fails(run(at(&node, &["pub", "a", &distrust, &token]), b""), 1, "certificate");
    assert_fails(run(at(&plain, &["pub", "a", &trust, &token]), b""), 1, "does not offer TLS");
}

#[test]
fn request_prints_the_answers_and_sub_the_subjects() {
    let node = Node::start(&["--client-websocket=127.0.0.1:0"]);
    let mut responder = node.client();
    responder.subscribe("ask");
    let sub = Sub::start(at(&node, &["sub", "*", "--subjects", "--count=2"]));
    let unused = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let servers = format!("--server=nats://{unused},ws://{}", node.address("websocket"));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2 {
                let request = responder.receive();
                assert_eq!(request.headers, b"NATS/1.0\r\nColour: deep blue\r\n\r\n");
                ["one", "two"].iter().for_each(|answer| responder.publish(&request.reply, answer));
            }
        });
        for flags in [["--replies=2", "--timeout=60s"], ["--replies=all", "--timeout=2s"]] {
            let mut request = bruit(&["request", "ask", "who?", "-HColour:deep blue", &servers]);
            assert_eq!(output(request.args(flags)), "one\ntwo\n");
        }
    });
    assert_eq!(sub.finish().1, b"ask who?\nask who?\n");
    assert_fails(run(at(&node, &["request", "ask", "--timeout=50ms"]), b"x"), 1, "no answer");
    assert_fails(run(at(&node, &["request", "void", "--timeout=60s"]), b"x"), 1, "nobody listens");
    assert_fails(run(at(&node, &["pub", "a", "x", "--header=no colon"]), b""), 2, "NAME:VALUE");
    let outcome =
        run(bruit(&["pub", "a", "x", &format!("--server=nats://ann:hunter2@{unused}")]), b"");
    assert!(outcome.0 == 1 && !outcome.1.contains("hunter2"), "{outcome:?}");
}

#[test]
fn the_benchmark_accounts_for_every_message_on_its_own_relays_and_on_a_target() {
    let _turn = alone();
    let node = Node::start(&[]);
    let target =
        format!("--target={} --target-pid={}", node.address("client"), node.process().pid());
    for flags in [
        "--nodes=2 --origins=2 --subjects=5",
        "--tls --websocket",
        "--mix --origins=4 --rounds=2",
        &format!("{target} --keyed --connections=20 --subscriptions=100"),
    ] {
        let mut bench = bruit(&["bench", "client", "--json", "--seconds=0.2"]);
        let report: serde_json::Value =
            serde_json::from_str(&output(bench.args(flags.split(' ')))).unwrap();
        let number = |key: &str| report[key].as_f64().unwrap();
        assert!(number("accepted") > 0.0 && number("relay_cpu_ns_per_msg") > 0.0, "{report}");
        assert_eq!(number("delivered"), 3.0 * number("accepted"), "{report}");
        assert_eq!(
            ["lost", "duplicates", "reordered", "damaged"].map(number),
            [0.0; 4],
            "{report}"
        );
    }
}
