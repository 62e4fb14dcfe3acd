//! The I/O layer against real sockets. Each test has one body, which runs on every backend.
#![allow(unsafe_code)]

#[path = "../support/mod.rs"]
pub mod support;

/// Runs each named function of the calling module, which takes a [`rig::Rig`], on every backend.
macro_rules! on_every_backend {
    ($($test:ident,)+) => {
        on_every_backend!(@ uring Uring $($test)+);
        on_every_backend!(@ epoll Epoll $($test)+);
        on_every_backend!(@ xdp Xdp $($test)+);
    };
    (@ $module:ident $backend:ident $($test:ident)+) => {
        mod $module {
            $(#[test]
            fn $test() {
                if let Some(rig) = crate::rig::Rig::new(bruit::io::Backend::$backend) {
                    super::$test(rig);
                }
            })+
        }
    };
}

mod allocations;
mod bypass;
mod datagrams;
mod hosts;
mod rig;
mod streams;
mod waiting;
