//! `CONNECT`, and the work that a login or a TLS handshake has done off the shard.

use std::sync::Arc;

use super::Server;
use super::input::Stop;
use crate::client::auth::{Credential, Verdict};
use crate::client::connection::{Options, Wait, label};
use crate::client::end::End;
use crate::client::outlet::Wrapping;
use crate::client::refusal::{Cause, Refusal};
use crate::client::text::Headers;
use crate::client::transport::{Fault, Tls, Transport};
use crate::client::workers::Work;
use crate::client::{Access, Host, Wires};
use crate::io::StreamId;
use crate::time::Tick;

/// The most results that one turn takes from the workers.
const RESULTS_PER_TURN: usize = 32;

/// What a worker hands back.
pub(super) enum Finished {
    /// The transport, and what it made of the bytes that it was given.
    Handshake(Box<Transport>, Result<Vec<u8>, Fault>),
    Login(Option<Credential>),
}

impl Server {
    /// Has a worker take the next step of a TLS handshake.
    pub(super) fn secure(&mut self, stream: StreamId, bytes: &[u8]) -> Stop {
        let Some(connection) = self.connections.get(stream) else { return End::Left.into() };
        let wrapping = std::mem::replace(&mut connection.outlet.wrapping, Wrapping::Away);
        let Wrapping::Layered(mut transport) = wrapping else { return End::ParserError.into() };
        let bytes = bytes.to_vec();
        connection.profile.job = Some(self.offload.submit(Work::Signature, move || {
            let mut plain = Vec::new();
            let opened = transport.open(&bytes, &mut plain).map(|()| plain);
            (stream, Finished::Handshake(transport, opened))
        }));
        Stop::Wait(Wait::Worker)
    }

    pub(super) fn take_finished(&mut self, now: Tick, host: &mut impl Host) {
        for _ in 0..RESULTS_PER_TURN {
            let Some((stream, finished)) = self.offload.poll() else { break };
            let Some(connection) = self.connections.get(stream) else { continue };
            connection.profile.job = None;
            let outcome = match finished {
                Finished::Handshake(transport, opened) => {
                    connection.outlet.wrapping = Wrapping::Layered(transport);
                    let opened = opened.map(|plain| connection.inlet.bytes.extend(plain));
                    opened
                        .map_err(End::from)
                        .and_then(|()| self.answer_transport(host.wires(), stream))
                }
                Finished::Login(None) => Err(End::Unauthorized),
                Finished::Login(credential) => self.admit(now, host.wires(), stream, credential),
            };
            match outcome {
                Ok(()) => self.take_input(now, host, stream, &[]),
                Err(end) => self.end(host.wires(), stream, end),
            }
        }
    }

    pub(super) fn connect(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        options: &[u8],
    ) -> Result<(), Stop> {
        let options: Options = serde_json::from_slice(options).map_err(|_| End::ParserError)?;
        let connection = self.connections.get(stream).ok_or(End::Left)?;
        let profile = &mut connection.profile;
        [profile.name, profile.lang, profile.version] =
            [&options.name, &options.lang, &options.version].map(|text| label(text.as_deref()));
        profile.user = label(options.claim.name());
        connection.is_verbose = options.verbose.unwrap_or(connection.is_verbose);
        connection.wants_echo = options.echo.unwrap_or(connection.wants_echo);
        connection.headers = match options.headers {
            None => connection.headers,
            Some(false) => Headers::Without,
            Some(true) if profile.lang.eq_ignore_ascii_case("java") => Headers::Ascii,
            Some(true) => Headers::AsSent,
        };
        connection.takes_updates = match options.protocol {
            None | Some(0) => false,
            Some(1) => true,
            Some(_) => return Err(End::BadProtocolVersion.into()),
        };
        connection.wants_no_responders =
            options.no_responders.unwrap_or(connection.wants_no_responders);
        if connection.wants_no_responders && connection.headers == Headers::Without {
            return Err(End::NoRespondersWithoutHeaders.into());
        }
        let tls = connection.outlet.transport().and_then(|transport| transport.tls.as_ref());
        let names = tls.map(Tls::peer_names).unwrap_or_default();
        if profile.user.is_empty() {
            profile.user = label(names.first().map(String::as_str));
        }
        match self.access.judge(&options.claim, profile.nonce.as_deref(), &names) {
            Verdict::Presented(credential) => Ok(self.admit(now, wires, stream, credential)?),
            Verdict::Unchecked(work, check) => {
                let job = move || (stream, Finished::Login(check()));
                profile.job = Some(self.offload.submit(work, job));
                Err(Stop::Wait(Wait::Worker))
            }
            Verdict::Refused => Err(End::Unauthorized.into()),
            Verdict::Jwt => Err(End::Jwt.into()),
        }
    }

    fn admit(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        credential: Option<Credential>,
    ) -> Result<(), End> {
        self.connections.get(stream).ok_or(End::Left)?.profile.credential = credential;
        self.apply_rights(now, wires, stream)?;
        self.acknowledge(now, wires, stream);
        Ok(())
    }

    /// Replaces the credentials, and judges each client and subscription by the new ones.
    pub fn set_access(&mut self, now: Tick, wires: &mut impl Wires, access: Arc<Access>) {
        self.access = access;
        for stream in self.connections.streams() {
            let account = self.connections.get(stream).and_then(|it| it.account.clone());
            if let Some(account) = account
                && let Err(end) = self.apply_rights(now, wires, stream)
            {
                let may_return = self.access.has_hash_for(&account);
                self.end(wires, stream, if may_return { End::CredentialChanged } else { end });
            }
        }
    }

    /// Gives a client the rights that its credential now has, and ends the subscriptions beyond them.
    fn apply_rights(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
    ) -> Result<(), End> {
        let connection = self.connections.get(stream).ok_or(End::Left)?;
        let account =
            self.access.account(connection.profile.credential).ok_or(End::Unauthorized)?;
        connection.profile.user = label(Some(&account.name));
        let old = connection.account.replace(account.clone());
        if old.is_some_and(|old| Arc::ptr_eq(&old, &account)) {
            return Ok(());
        }
        connection.responses =
            account.may_respond.then(|| connection.responses.take().unwrap_or_default());
        if let Some(Wait::Quota(opens)) = &mut connection.wait {
            *opens = now;
        }
        self.subscriptions.forget_route();
        let subscriptions = &self.subscriptions;
        let describe =
            |id: &u32| (*id, subscriptions.pattern(*id), subscriptions.queue(*id).to_vec());
        let all = connection.subscriptions.iter().map(describe);
        let revoked: Vec<_> =
            all.filter(|(_, it, queue)| !account.subscribe.allows_in(it, queue)).collect();
        for (id, ..) in &revoked {
            self.subscriptions.remove(connection, *id);
        }
        for (_, pattern, queue) in &revoked {
            self.refuse(now, wires, stream, Refusal::Subscribe(pattern, queue, Cause::Permission));
        }
        Ok(())
    }
}
