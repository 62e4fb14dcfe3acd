//! Copy and zero-copy mode: how each lays out its frames, and where zero-copy is safe.

use super::echo::Witnesses;

/// What the kernel keeps free before a received frame.
const HEADROOM: usize = 256;
/// Above this MTU a frame may not fit one page, with what drivers keep around it.
pub(super) const SINGLE_PAGE_MTU: usize = 3000;
pub(super) const RECEIVE_FRAMES: u32 = 2048;

/// Who moves a frame between the device and the node's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// The kernel copies the node's own frames, and the device never sees the node's memory.
    Copy,
    /// The device, which then receives the whole queue's traffic there.
    ZeroCopy,
}

impl Mode {
    /// The size of the buffer for each frame. `igb`, `igc` and `ixgbe` round what is left after the
    /// headroom down to whole KiB, which would leave 1,024 of 2,048 bytes.
    pub fn chunk_bytes(self, mtu: usize) -> usize {
        if self == Self::Copy && mtu <= 1500 { 2048 } else { 4096 }
    }

    /// The longest frame that is taken or sent.
    pub fn longest_frame(self, mtu: usize) -> usize {
        self.chunk_bytes(mtu) - HEADROOM
    }

    /// How many received frames may wait for the node. The rest are the device's to receive into.
    pub fn quota(self) -> u32 {
        if self == Self::Copy { RECEIVE_FRAMES } else { RECEIVE_FRAMES / 2 }
    }
}

/// Why zero-copy mode is not used although the driver has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ZeroCopyObstacle {
    /// The host's long frames would not fit the node's buffers.
    #[error("frames of the interface's MTU do not fit a page")]
    Mtu,
    /// Nothing shows that the host's long frames still arrive.
    #[error("no gateway or neighbour echoes a ping of the interface's full MTU")]
    Unproven,
}

impl ZeroCopyObstacle {
    /// What would remove it.
    pub fn fix(self) -> String {
        match self {
            Self::Mtu => format!("lower the MTU to {SINGLE_PAGE_MTU} or less"),
            Self::Unproven => {
                "let the gateway, or a host that `ip neighbour` lists, answer pings".into()
            }
        }
    }

    pub(super) fn of_mtu(mtu: usize) -> Option<Self> {
        (mtu > SINGLE_PAGE_MTU).then_some(Self::Mtu)
    }

    pub(super) fn of_echo(witnesses: &std::io::Result<Witnesses>) -> Option<Self> {
        let is_proven = witnesses.as_ref().is_ok_and(|it| it.echo_full_size().unwrap_or(false));
        (!is_proven).then_some(Self::Unproven)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wherever_zero_copy_is_allowed_a_full_frame_fits_a_buffer_rounded_down_to_whole_kib() {
        // Ethernet's header, two VLAN tags, the frame check and a hardware timestamp.
        const AROUND: usize = 14 + 8 + 4 + 16;
        for mtu in (68..=65_535).filter(|&mtu| ZeroCopyObstacle::of_mtu(mtu).is_none()) {
            assert!(mtu + AROUND <= Mode::ZeroCopy.longest_frame(mtu) / 1024 * 1024, "{mtu}");
        }
        assert_eq!(ZeroCopyObstacle::of_mtu(1500), None);
    }
}
