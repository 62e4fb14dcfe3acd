//! The floor: a reflector that sends a reply of the usual size without reading the query.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;

use crate::io::{self, Backend, Event, Outbox, Setup, socket};
use crate::settings::Value;

/// How far from its end each of the load's queries, and the reply, has its transaction id.
const TRANSACTION_FROM_END: usize = 20;

#[derive(Debug, clap::Args)]
pub struct Floor {
    #[arg(value_parser = Backend::parse)]
    io: Backend,
    ip: IpAddr,
}

impl Floor {
    pub fn run(&self) -> Result<()> {
        let config = io::Config { io: self.io, ..io::Config::default() };
        let mut setup = Setup::new(&config)?;
        for socket in socket::listen_udp((self.ip, 0).into(), 1, &config)? {
            println!("{}", socket.local_addr().port());
            setup.add_udp(socket);
        }
        let (mut driver, mut outbox) = (setup.start()?, Outbox::new(2 << 20, 1024));
        let reply = format!(
            "d1:rd2:id20:{0:20}5:nodes208:{0:208}5:token8:{0:8}e1:t4:{0:4}1:v4:{0:4}1:y1:re",
            ""
        );
        let mut reply = reply.into_bytes();
        let place = reply.len() - TRANSACTION_FROM_END;
        loop {
            driver.wait(&mut outbox, Duration::MAX)?;
            driver.dispatch(|event, _| {
                let Event::Datagrams { socket, from, segment_size, bytes } = event else { return };
                for end in bytes
                    .chunks(segment_size)
                    .filter_map(<[u8]>::last_chunk::<TRANSACTION_FROM_END>)
                {
                    reply[place..][..4].copy_from_slice(&end[..4]);
                    outbox.push(socket, from, &reply);
                }
            });
        }
    }
}
