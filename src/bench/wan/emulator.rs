//! Two network namespaces, and a thread that carries their packets over the simulator's line.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bench::schedule::{Latency, now};
use crate::bench::wire::{INTERFACE, Namespace};
use crate::io::tun;
use crate::sim::Line;

/// The line moves packets this often, which bounds its error.
const STEP: Duration = Duration::from_micros(200);
const MTU: usize = 1500;

/// One end of the line.
pub struct Site {
    pub namespace: Namespace,
    /// Where servers listen, and where the competing flows run.
    pub server_ip: Ipv4Addr,
    pub rival_ip: Ipv4Addr,
}

/// What the thread shares with the benchmark.
pub struct State {
    /// From the near site, and back.
    pub lines: [Line; 2],
    /// How long packets from the near site waited in the queue.
    pub queue: Latency,
}

pub struct Emulator {
    /// The publishers' site, and the subscriber's.
    pub sites: [Site; 2],
    state: Arc<Mutex<State>>,
}

impl Emulator {
    /// TCP runs under the congestion control `server_tcp` between servers, and `rival_tcp` beside them.
    pub fn start(line: &Line, server_tcp: &str, rival_tcp: &str) -> Result<Self> {
        let site = |index| {
            let namespace = Namespace::create()
                .context("cannot make a network namespace; an emulated line needs root")?;
            // From the block set aside for benchmarks.
            let [server_ip, rival_ip] = [0, 1].map(|net| Ipv4Addr::new(198, 18, net, index));
            anyhow::Ok(Site { namespace, server_ip, rival_ip })
        };
        let sites = [site(1)?, site(2)?];
        let plug = |site: &Site, other: &Site| {
            let device = site
                .namespace
                .enter(|| tun::create(INTERFACE))
                .context("cannot make a TUN device")?;
            site.namespace.run("ip link set lo up")?;
            site.namespace
                .run(&format!("ip link set {INTERFACE} mtu {MTU} txqueuelen 20000 up"))?;
            for (own, far, tcp) in [
                (site.server_ip, other.server_ip, server_tcp),
                (site.rival_ip, other.rival_ip, rival_tcp),
            ] {
                site.namespace.run(&format!("ip address add {own} dev {INTERFACE}"))?;
                site.namespace
                    .run(&format!("ip route add {far} dev {INTERFACE} src {own} congctl {tcp}"))?;
            }
            anyhow::Ok(device)
        };
        let devices = [plug(&sites[0], &sites[1])?, plug(&sites[1], &sites[0])?];
        let state = Arc::new(Mutex::new(State {
            lines: [line.clone(), line.clone()],
            queue: Latency::default(),
        }));
        let shared = Arc::downgrade(&state);
        std::thread::Builder::new().name("line".into()).spawn(move || carry(&devices, &shared))?;
        Ok(Self { sites, state })
    }

    /// The line stands still while this is held.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs until the emulator is dropped.
fn carry(devices: &[File; 2], state: &Weak<Mutex<State>>) {
    let (mut in_transit, mut count, mut packet) = (BTreeMap::new(), 0u64, [0; MTU]);
    let mut rng = rand::rng();
    while let Some(state) = state.upgrade() {
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        for (from, mut device) in devices.iter().enumerate() {
            while let Ok(len) = device.read(&mut packet) {
                let at = now();
                if from == 0 {
                    let leaves_at = at + state.lines[0].queue(at);
                    state.queue.record(at, leaves_at);
                }
                if let Some(arrival) = state.lines[from].carry(&mut rng, at, len) {
                    count += 1;
                    in_transit.insert((arrival, count), (1 - from, packet[..len].to_vec()));
                }
            }
        }
        drop(state);
        let time = now();
        while let Some(entry) = in_transit.first_entry().filter(|entry| entry.key().0 <= time) {
            let (to, packet) = entry.remove();
            // A packet that the kernel refuses is lost, as on any line.
            let _ = (&devices[to]).write(&packet);
        }
        std::thread::sleep(STEP);
    }
}
