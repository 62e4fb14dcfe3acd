//! Drives a three-node cluster with async-nats. `tests/nats/clients.rs` describes the scenario.

use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, HeaderMap, Message, Subscriber};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

type Result<T> = std::result::Result<T, async_nats::Error>;

const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(50);

async fn connect(address: &str, secure: &[String]) -> Result<Client> {
    let mut options = ConnectOptions::new().request_timeout(Some(PATIENCE));
    if let [authority, token] = secure {
        options = options.add_root_certificates(authority.into()).token(token.clone());
    }
    Ok(options.connect(address).await?)
}

/// This client's `flush` does not wait for the server, so a message to itself stands in for it.
async fn subscribe(client: &Client, pattern: &'static str) -> Result<Subscriber> {
    let subscriber = client.subscribe(pattern).await?;
    let inbox = client.new_inbox();
    let mut echo = client.subscribe(inbox.clone()).await?;
    client.publish(inbox, "".into()).await?;
    next(&mut echo).await?;
    Ok(subscriber)
}

async fn next(subscriber: &mut Subscriber) -> Result<Message> {
    Ok(timeout(PATIENCE, subscriber.next()).await?.ok_or("the subscription ended")?)
}

async fn wildcards(near: &Client, far: &Client) -> Result<()> {
    let (mut one, mut rest) = (subscribe(far, "w.*.x").await?, subscribe(far, "w.>").await?);
    let subjects = ["w.a", "w.a.b.x", "w.a.x"];
    for subject in subjects {
        near.publish(subject, subject.into()).await?;
    }
    assert_eq!(next(&mut one).await?.payload, "w.a.x");
    for subject in subjects {
        assert_eq!(next(&mut rest).await?.subject.as_str(), subject);
    }
    Ok(())
}

async fn headers_and_keys(near: &Client, middle: &Client, far: &Client) -> Result<()> {
    let mut subscriber = subscribe(far, "keyed").await?;
    let mut headers = HeaderMap::new();
    headers.insert("Colour", "deep blue");
    headers.insert("Nats-Msg-Id", "7");
    near.publish_with_headers("keyed", headers.clone(), "first".into()).await?;
    assert_eq!(next(&mut subscriber).await?.headers.as_ref(), Some(&headers));
    middle.publish_with_headers("keyed", headers, "again".into()).await?;
    middle.publish("keyed", "last".into()).await?;
    assert_eq!(next(&mut subscriber).await?.payload, "last");
    Ok(())
}

async fn large_request(near: &Client, far: &Client) -> Result<()> {
    let mut service = subscribe(far, "reverse").await?;
    let question: Vec<u8> = (0..1 << 20).map(|at| (at % 251) as u8).collect();
    let reversed = |bytes: &[u8]| bytes.iter().rev().copied().collect::<Vec<_>>();
    let serve = async {
        let request = next(&mut service).await?;
        let reply = request.reply.ok_or("no reply subject")?;
        Result::Ok(far.publish(reply, reversed(&request.payload).into()).await?)
    };
    let (answer, served) = tokio::join!(near.request("reverse", question.clone().into()), serve);
    served?;
    assert!(answer?.payload == reversed(&question));
    Ok(())
}

async fn mistakes(client: &Client) -> Result<()> {
    let mut subscriber = subscribe(client, "user.>").await?;
    for subject in ["user.", "user..b", "user.*"] {
        // This client may refuse a subject by itself.
        let _ = client.publish(subject, "typo".into()).await;
    }
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Msg-Id", "k".repeat(1100));
    client.publish_with_headers("user.a", headers, "long".into()).await?;
    client.publish("user.a", "right".into()).await?;
    assert_eq!(next(&mut subscriber).await?.payload, "right");
    Ok(())
}

async fn slow_consumer(client: &Client) -> Result<()> {
    let _flood = subscribe(client, "flood").await?;
    let mut back = subscribe(client, "back").await?;
    println!("pause the client");
    next(&mut back).await.map(drop)
}

async fn failover(near: &Client, far: &Client) -> Result<()> {
    let mut subscriber = subscribe(near, "after").await?;
    let first = near.server_info().server_id;
    println!("kill the first node");
    while near.server_info().server_id == first || near.connection_state() != State::Connected {
        sleep(PAUSE).await;
    }
    while timeout(PAUSE, subscriber.next()).await.map_or(true, |message| message.is_none()) {
        far.publish("after", "hello".into()).await?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [address] = &arguments[..] {
        return slow_consumer(&connect(address, &[]).await?).await;
    }
    let (addresses, secure) = arguments.split_at(3);
    let near = connect(&addresses[0], secure).await?;
    let middle = connect(&addresses[1], secure).await?;
    let far = connect(&addresses[2], secure).await?;
    wildcards(&near, &far).await?;
    headers_and_keys(&near, &middle, &far).await?;
    large_request(&near, &far).await?;
    mistakes(&middle).await?;
    timeout(PATIENCE, failover(&near, &far)).await?
}
