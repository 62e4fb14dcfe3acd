//! Where operations and extensions end. Variants carry no length, so the only way past one is to
//! know its shape; a relay needs nothing else of them, and runs of fixed fields are one step.

use super::reader::{Reader, Result, WireError};
use Step::{B, Group, List, Maybe, N, Operation, S, Variant, Virtual};

/// Far more than any proposal needs, and far less than a stack holds.
const MAX_NESTING: u32 = 32;
/// Nodes of chain version 3.2.0 know the operations before this tag.
const FIRST_LATER_OPERATION: usize = 66;

type Layout = &'static [Step];

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// So many bytes.
    N(u16),
    /// A string.
    S,
    /// A bool.
    B,
    Group(Layout),
    List(Layout),
    Maybe(Layout),
    /// A tag, which picks one of the layouts.
    Variant(&'static [Layout]),
    Operation,
    /// No bytes: marks an operation that only the chain itself may issue.
    Virtual,
    /// No bytes: marks a layout that chain version 3.2.0 does not know.
    Later,
}

const NAMES: Step = List(&[S]);
const KEYS: Step = List(&[N(33)]);
/// Accounts with weights.
const ROUTES: Step = List(&[S, N(2)]);
const AUTH: Step = Group(&[N(4), ROUTES, List(&[N(35)])]);
const NEW_AUTH: Step = Maybe(&[AUTH]);
/// Extensions, of which only the empty one exists.
const EXT: Step = List(&[Variant(&[&[]])]);
const PROPERTIES: Step = Variant(&[
    &[N(74)],
    &[N(82)],
    &[N(92)],
    &[N(190)],
    &[N(194)],
    &[Step::Later, N(347), B, N(4), B, N(14), B, N(106)],
]);

/// What follows a transaction's expiration, up to its signatures.
pub(super) const TRANSACTION_BODY: Layout = &[List(&[Operation]), EXT];

pub(super) const HEADER_EXTENSIONS: Layout = &[List(&[Variant(&[
    &[],
    &[N(4)],                                  // version
    &[N(8)],                                  // hardfork vote
    &[Step::Later, N(28), List(&[S, N(65)])], // quorum certificate
    &[Step::Later, N(4), List(&[S, N(69)])],  // timeout certificate
    &[Step::Later, S, N(182)],                // equivocation proof
    &[Step::Later, N(4), List(&[S, N(89)])],  // timeout certificate, second form
])])];

#[rustfmt::skip]
static OPERATIONS: [Layout; 105] = [
    /*   0 vote */ &[S, S, S, N(2)],
    /*   1 content */ &[S, S, S, S, S, S, N(2), S, List(&[Variant(&[&[ROUTES]])])],
    /*   2 transfer */ &[S, S, N(16), S],
    /*   3 transfer_to_vesting */ &[S, S, N(16)],
    /*   4 withdraw_vesting */ &[S, N(16)],
    /*   5 account_update */ &[S, NEW_AUTH, NEW_AUTH, NEW_AUTH, N(33), S],
    /*   6 validator_update */ &[S, S, N(33)],
    /*   7 account_validator_vote */ &[S, S, B],
    /*   8 account_validator_proxy */ &[S, S],
    /*   9 delete_content */ &[S, S],
    /*  10 custom */ &[NAMES, NAMES, S, S],
    /*  11 set_withdraw_vesting_route */ &[S, S, N(2), B],
    /*  12 request_account_recovery */ &[S, S, AUTH, EXT],
    /*  13 recover_account */ &[S, AUTH, AUTH, EXT],
    /*  14 change_recovery_account */ &[S, S, EXT],
    /*  15 escrow_transfer */ &[S, S, N(20), S, N(16), S, N(8)],
    /*  16 escrow_dispute */ &[S, S, S, S, N(4)],
    /*  17 escrow_release */ &[S, S, S, S, S, N(20)],
    /*  18 escrow_approve */ &[S, S, S, S, N(4), B],
    /*  19 delegate_vesting_shares */ &[S, S, N(16)],
    /*  20 account_create */ &[N(32), S, S, AUTH, AUTH, AUTH, N(33), S, S, EXT],
    /*  21 account_metadata */ &[S, S],
    /*  22 proposal_create */ &[S, S, S, N(4), List(&[Operation]), Maybe(&[N(4)]), EXT],
    /*  23 proposal_update */ &[S, S, NAMES, NAMES, NAMES, NAMES, NAMES, NAMES, KEYS, KEYS, EXT],
    /*  24 proposal_delete */ &[S, S, S, EXT],
    /*  25 chain_properties_update */ &[S, N(74)],
    /*  26 author_reward */ &[Virtual, S, S, N(32)],
    /*  27 curation_reward */ &[Virtual, S, N(16), S, S],
    /*  28 content_reward */ &[Virtual, S, S, N(16)],
    /*  29 fill_vesting_withdraw */ &[Virtual, S, S, N(32)],
    /*  30 shutdown_validator */ &[Virtual, S],
    /*  31 hardfork */ &[Virtual, N(4)],
    /*  32 content_payout_update */ &[Virtual, S, S],
    /*  33 content_benefactor_reward */ &[Virtual, S, S, S, N(16)],
    /*  34 return_vesting_delegation */ &[Virtual, S, N(16)],
    /*  35 committee_worker_create_request */ &[S, S, S, N(36)],
    /*  36 committee_worker_cancel_request */ &[S, N(4)],
    /*  37 committee_vote_request */ &[S, N(6)],
    /*  38 committee_cancel_request */ &[Virtual, N(4)],
    /*  39 committee_approve_request */ &[Virtual, N(4)],
    /*  40 committee_payout_request */ &[Virtual, N(4)],
    /*  41 committee_pay_request */ &[Virtual, S, N(20)],
    /*  42 validator_reward */ &[Virtual, S, N(16)],
    /*  43 create_invite */ &[S, N(49)],
    /*  44 claim_invite_balance */ &[S, S, S],
    /*  45 invite_registration */ &[S, S, S, N(33)],
    /*  46 versioned_chain_properties_update */ &[S, PROPERTIES],
    /*  47 award */ &[S, S, N(10), S, ROUTES],
    /*  48 receive_award */ &[Virtual, S, S, N(8), S, N(16)],
    /*  49 benefactor_award */ &[Virtual, S, S, S, N(8), S, N(16)],
    /*  50 set_paid_subscription */ &[S, S, N(20)],
    /*  51 paid_subscribe */ &[S, S, N(20), B],
    /*  52 paid_subscription_action */ &[Virtual, S, S, N(36)],
    /*  53 cancel_paid_subscription */ &[Virtual, S, S],
    /*  54 set_account_price */ &[S, S, N(16), B],
    /*  55 set_subaccount_price */ &[S, S, N(16), B],
    /*  56 buy_account */ &[S, S, N(65)],
    /*  57 account_sale */ &[Virtual, S, N(16), S, S],
    /*  58 use_invite_balance */ &[S, S, S],
    /*  59 expire_escrow_ratification */ &[Virtual, S, S, S, N(40)],
    /*  60 fixed_award */ &[S, S, N(26), S, ROUTES],
    /*  61 target_account_sale */ &[S, S, S, N(16), B],
    /*  62 bid */ &[Virtual, S, S, N(16)],
    /*  63 outbid */ &[Virtual, S, S, N(16)],
    /*  64 set_reward_sharing */ &[S, N(2)],
    /*  65 stakeholder_reward */ &[Virtual, S, S, N(16)],
    /*  66 pm_oracle_register */ &[S, N(34), S, S, S, B, EXT],
    /*  67 pm_oracle_update */ &[S, Maybe(&[N(16)]), Maybe(&[N(2)]), Maybe(&[N(16)]), Maybe(&[S]), Maybe(&[S]), Maybe(&[S]), Maybe(&[B]), EXT],
    /*  68 pm_create_market */ &[S, S, N(1), NAMES, S, N(60), B, B, B, B, N(2), S, N(2), S, EXT],
    /*  69 pm_oracle_accept_market */ &[S, N(8), B, N(18), EXT],
    /*  70 pm_place_bet */ &[S, N(36), EXT],
    /*  71 pm_commit_bet */ &[S, N(58), EXT],
    /*  72 pm_reveal_bet */ &[S, N(27), S, N(8), EXT],
    /*  73 pm_cancel_bet */ &[S, N(16), EXT],
    /*  74 pm_add_liquidity */ &[S, N(24), EXT],
    /*  75 pm_withdraw_liquidity */ &[S, N(24), EXT],
    /*  76 pm_resolve_market */ &[S, N(10), S, S, EXT],
    /*  77 pm_no_contest */ &[S, N(8), S, EXT],
    /*  78 pm_dispute_create */ &[S, N(10), S, EXT],
    /*  79 pm_dispute_vote */ &[S, N(12), EXT],
    /*  80 pm_dispute_resolve */ &[S, N(26), B, N(4), B, N(4), EXT],
    /*  81 pm_transfer_position */ &[S, N(8), S, N(8), S, EXT],
    /*  82 pm_lazy_deposit */ &[S, N(16), EXT],
    /*  83 pm_lazy_withdraw */ &[S, N(8), B, EXT],
    /*  84 pm_batch_settle */ &[Virtual, N(16)],
    /*  85 pm_commit_forfeit */ &[Virtual, S, N(48)],
    /*  86 pm_auto_payout */ &[Virtual, S, N(32)],
    /*  87 pm_dispute_finalize */ &[Virtual, S, N(26)],
    /*  88 pm_dispute_auto_close */ &[Virtual, S, N(24)],
    /*  89 pm_oracle_missed_penalty */ &[Virtual, S, N(24)],
    /*  90 pm_lazy_recall */ &[Virtual, N(24)],
    /*  91 pm_leverage_open */ &[S, N(52), EXT],
    /*  92 pm_leverage_close */ &[S, N(16), EXT],
    /*  93 pm_leverage_convert */ &[S, N(10), EXT],
    /*  94 pm_leverage_liquidate */ &[Virtual, S, N(65)],
    /*  95 pm_leverage_resolve */ &[Virtual, S, N(16), B, N(36)],
    /*  96 pm_market_accepted */ &[Virtual, S, S, N(26), B],
    /*  97 pm_payout */ &[Virtual, S, N(51)],
    /*  98 pm_dispute_oracle_respond */ &[S, N(8), S, EXT],
    /*  99 pm_unban */ &[S, S, B, B, EXT],
    /* 100 pm_ban_expired */ &[Virtual, S, B, B],
    /* 101 pm_market_expired */ &[Virtual, S, S, N(24)],
    /* 102 pm_dispute_opened */ &[Virtual, S, S, N(10)],
    /* 103 pm_early_exit_claim_paid */ &[Virtual, S, N(42)],
    /* 104 pm_lp_payout */ &[Virtual, S, N(56)],
];

/// What a walk came across.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Marks {
    pub has_virtual: bool,
    pub has_later: bool,
}

impl Marks {
    /// Moves `reader` past one value of `layout`.
    #[inline]
    pub fn skip(&mut self, layout: Layout, reader: &mut Reader<'_>) -> Result<()> {
        self.walk(layout, reader, 0)
    }

    fn walk(&mut self, layout: Layout, reader: &mut Reader<'_>, nesting: u32) -> Result<()> {
        for step in layout {
            match *step {
                N(len) => _ = reader.take(len.into())?,
                S => _ = reader.string()?,
                B => _ = reader.get::<bool>()?,
                Group(fields) => self.walk(fields, reader, nesting)?,
                List(item) => {
                    for _ in 0..reader.count()? {
                        self.walk(item, reader, nesting)?;
                    }
                }
                Maybe(value) => {
                    if reader.get()? {
                        self.walk(value, reader, nesting)?;
                    }
                }
                Variant(layouts) => {
                    let body = layouts.get(reader.varint()?).ok_or(WireError::UnknownTag)?;
                    self.walk(body, reader, nesting)?;
                }
                Operation if nesting == MAX_NESTING => return Err(WireError::TooDeep),
                Operation => {
                    let tag = reader.varint()?;
                    self.has_later |= tag >= FIRST_LATER_OPERATION;
                    let body = OPERATIONS.get(tag).ok_or(WireError::UnknownTag)?;
                    self.walk(body, reader, nesting + 1)?;
                }
                Virtual => self.has_virtual = true,
                Step::Later => self.has_later = true,
            }
        }
        Ok(())
    }
}
