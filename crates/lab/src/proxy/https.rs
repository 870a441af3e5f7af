//! The proxy in front of an HTTPS server. It shows the lab's certificate.

use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::Result;

use super::{Call, Effect, INJECTED, Loss, Proxy};
use crate::http::{Request, Response, Service, serve};

struct Relay<F> {
    proxy: Proxy,
    classify: fn(&Request) -> Call,
    forward: F,
}

impl Proxy {
    pub fn https(
        classify: fn(&Request) -> Call,
        forward: impl Fn(Request) -> Result<Response> + Send + Sync + 'static,
    ) -> Result<(Self, SocketAddr)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let proxy = Self::default();
        let address = listener.local_addr()?;
        serve(listener, Relay { proxy: proxy.clone(), classify, forward })?;
        Ok((proxy, address))
    }

    /// `None` ends the connection with no reply.
    pub(super) fn pass(
        &self,
        call: Call,
        forward: impl FnOnce() -> Result<Response>,
    ) -> Option<Response> {
        if self.is_cut() {
            return None;
        }
        let Some(fault) = self.count(call) else {
            return forward().ok().filter(|_| !self.is_cut());
        };
        if fault.loss == Loss::Reply {
            let _ = forward();
        }
        self.apply_effect(&fault.effect);
        let error = Response { status: 500, reason: INJECTED.into(), ..Response::default() };
        matches!(fault.effect, Effect::Error).then_some(error)
    }
}

impl<F: Fn(Request) -> Result<Response> + Send + Sync + 'static> Service for Relay<F> {
    fn accepts(&self, _: &TcpStream) -> bool {
        !self.proxy.is_cut()
    }

    fn answer(&self, request: Request) -> Option<Response> {
        self.proxy.pass((self.classify)(&request), || (self.forward)(request))
    }
}
