//! A page in headless Chromium, with nats.js over WebSocket.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Stdio;

use crate::clients::{in_project, installed};
use crate::support::{Client, Node, Process, alone, command, output, program};

#[test]
fn a_page_subscribes_and_publishes() {
    let Some(packages) = installed("target/clients/node_modules") else { return };
    let Some(esbuild) = installed("target/clients/node_modules/.bin/esbuild") else { return };
    let Some(chromium) = program("chromium") else { return };
    let _turn = alone();
    let mut bundler = command(esbuild);
    bundler.arg(in_project("tools/clients/page.js")).args(["--bundle", "--format=esm"]);
    let script = output(bundler.env("NODE_PATH", &packages));
    let page = format!("<!doctype html><script type=\"module\">{script}</script>");
    let site = TcpListener::bind("127.0.0.1:0").unwrap();
    let origin = format!("http://{}", site.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in site.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(
                stream,
                "HTTP/1.0 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}"
            );
        }
    });

    let profile = tempfile::tempdir().unwrap();
    let token = profile.path().join("token");
    std::fs::write(&token, crate::TOKEN).unwrap();
    let token = format!("--client-token-file={}", token.display());
    let node = Node::start(&[
        "--client-websocket=127.0.0.1:0",
        "--client-websocket-origin",
        &origin,
        &token,
    ]);
    let mut client = Client::open(node.connect("client"));
    client.send(format!("CONNECT {{\"verbose\":false,\"auth_token\":\"{}\"}}\r\n", crate::TOKEN));
    client.subscribe("page.ready");
    client.subscribe("answer");

    let mut browser = command(chromium);
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                 --disable-background-networking --disable-component-update --no-proxy-server";
    browser.args(quiet.split(' ')).arg(format!("--user-data-dir={}", profile.path().display()));
    browser.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    browser.arg(format!(
        "{origin}/?server=ws://{}&token={}",
        node.address("websocket"),
        crate::TOKEN
    ));
    let _browser = Process::spawn(browser.stdout(Stdio::null()).stderr(Stdio::null())).unwrap();

    assert!(String::from_utf8(client.receive().payload).unwrap().contains("Chrome"));
    let mut question = Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8));
    client.send([b"PUB page.reverse answer 1048576\r\n", &question[..], b"\r\n"].concat());
    question.reverse();
    assert!(client.receive().payload == question);
}
