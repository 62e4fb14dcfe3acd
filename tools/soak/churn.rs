//! Visitors: nodes that join, publish a little, run errands, and then leave, crash or freeze.

use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bruit::bench::schedule::{Schedule, now};

use crate::support::load::{Publisher, Subscriber};
use crate::support::{Host, Node, Signal, wait_until};
use crate::{RESIDENTS, errands, joining, start};

/// Each visitor publishes under a number of its own. These last for a day.
pub const ORIGINS: Range<u32> = RESIDENTS.len() as u32..10_000;

const INTERVAL: Duration = Duration::from_secs(15);
/// Long enough to be declared dead.
const FREEZE: Duration = Duration::from_secs(10);

pub struct Churn<'a> {
    slots: [(Host, Option<Node>); 3],
    residents: &'a [Node],
    data: &'a Path,
    pub visitors: u32,
    /// How many messages all visitors have published, errands aside.
    pub sent: u64,
    /// What each resident has given to clients on errands.
    pub delivered: [u64; RESIDENTS.len()],
}

impl<'a> Churn<'a> {
    pub fn new(hosts: [Host; 3], residents: &'a [Node], data: &'a Path) -> Self {
        let (visitors, sent, delivered) = Default::default();
        Self { slots: hosts.map(|host| (host, None)), residents, data, visitors, sent, delivered }
    }

    pub fn run_until(&mut self, end: Instant, subscribers: &[Subscriber]) {
        while Instant::now() + INTERVAL < end {
            let next = Instant::now() + INTERVAL;
            self.replace_oldest();
            assert!(
                subscribers.iter().all(|it| it.seen().ended.is_none()),
                "a subscriber was cut off"
            );
            sleep(next - Instant::now());
        }
    }

    /// The periods of the choices have no common factor, so that every combination comes up.
    fn replace_oldest(&mut self) {
        let turn = self.visitors as usize;
        let (host, slot) = &mut self.slots[turn % 3];
        if let Some(mut leaver) = slot.take() {
            match turn % 4 {
                0 => leaver.signal(Signal::SIGTERM),
                1 => {
                    leaver.signal(Signal::SIGSTOP);
                    sleep(FREEZE);
                    leaver.signal(Signal::SIGCONT);
                    leaver.wait_ready();
                    leaver.signal(Signal::SIGTERM);
                }
                _ => leaver.signal(Signal::SIGKILL),
            }
            let status = leaver.wait_exit();
            assert!(status.success() || turn % 4 > 1, "a visitor left with {status}");
        }

        let running = self.residents.len() + (turn + 1).min(3);
        let place = turn % 5 % self.residents.len();
        let resident = &self.residents[place];
        let mut flags = joining(resident);
        // What a visitor published of the ledger just before it crashed could not be accounted for.
        flags.extend(["--shards=1", "--dlt-backbone=false"].map(String::from));
        if turn % 7 < 3 {
            // With a directory, it comes back under its old id and with its old blocks.
            flags.push(format!("--data-dir={}/{}", self.data.display(), host.ip));
        }
        let visitor = slot.insert(start(host, flags));

        let origin = ORIGINS.start + self.visitors;
        let schedule = Schedule::new(now(), Duration::from_secs(1), Some(200));
        let publisher =
            Publisher::start(visitor.connect("client"), "load.visitor", origin, 300, schedule);
        self.sent += publisher.and_then(Publisher::finish).unwrap().sent();
        // A request gets no 503 if a crash is found out while it is in doubt.
        wait_until("the visitor to list those that run", || alive(visitor) == running);
        self.delivered[place] += errands::run(self.visitors, visitor, resident);
        self.visitors += 1;

        // Clients come and go too.
        for _ in 0..20 {
            Subscriber::start(resident.connect("client"), &format!("idle.{origin}.*"), 1).unwrap();
        }
    }
}

fn alive(node: &Node) -> usize {
    let members: Vec<serde_json::Value> = serde_json::from_str(&node.get("/members").1).unwrap();
    members.iter().filter(|member| member["state"] == "alive").count()
}
