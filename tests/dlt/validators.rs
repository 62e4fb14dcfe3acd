//! Validators whose way to the network is the relay, and forgers who would use it too.

use bruit::dlt::Config;
use bruit::dlt::forge::Forge;
use bruit::dlt::wire::Block;

use crate::strict::Strict;
use crate::world::{World, forge};

/// A restarted relay whose upstream knows ann, who signed the chain so far, and ben.
fn network(config: Config) -> (World, Forge, Vec<Vec<u8>>) {
    let mut forge = forge();
    let blocks: Vec<_> = (0..20).map(|_| forge.block(&[])).collect();
    let mut upstream = Strict::holding(&blocks).started_from_snapshot();
    upstream.validators = Some(vec![forge.key(), forge.rival("ben").key()]);
    (World::restarted(config, &blocks, vec![upstream]), forge, blocks)
}

#[test]
fn a_validators_blocks_reach_the_upstream_and_the_other_peers_by_default() {
    for name in ["ann", "ben"] {
        let (mut world, forge, blocks) = network(Config::default());
        let mut forge = forge.rival(name);
        let [validator, consumer] = [(); 2].map(|()| world.accept(Strict::holding(&blocks)));
        for round in 0..60 {
            world.produce(if round % 5 == 4 { 0 } else { validator }, &forge.block(&[]));
            let heads = [0, validator, consumer].map(|peer| world[peer].head());
            assert_eq!((heads, world.head()), ([forge.head; 3], forge.head), "{name}, {round}");
            world.wait(round % 2);
        }
        world.assert_blameless();
    }
}

#[test]
fn blocks_that_a_validator_made_while_it_was_cut_off_are_fetched_from_it() {
    let (mut world, mut forge, mut blocks) = network(Config::default());
    blocks.extend((0..10).map(|_| forge.block(&[])));
    world.accept(Strict::holding(&blocks));
    world.wait(5);
    assert_eq!([world[0].head(), world.head()], [forge.head; 2]);
    world.assert_blameless();
}

#[test]
fn forgers_store_nothing_earn_no_ban_and_do_not_crowd_out_the_validator() {
    let (mut world, mut forge, blocks) = network(Config::default());
    let [validator, consumer] = [(); 2].map(|()| world.accept(Strict::holding(&blocks)));
    let forgers = [(); 30].map(|()| world.accept(Strict::holding(&blocks).deaf()));
    for round in 0..10 {
        for (index, forger) in forgers.iter().cycle().take(150).enumerate() {
            let mut impostor = forge.rival(&format!("mallory-{round}-{index}"));
            impostor.name = forge.name.clone();
            world[*forger].push(&impostor.quick_block(&[]));
        }
        let real = forge.block(&[]);
        let mut twin = real.clone();
        twin[real.len() - 66] -= 4;
        world.send_block(forgers[0], &twin);
        world.produce(validator, &real);
        assert_eq!([world[0].head(), world.head(), world[consumer].head()], [forge.head; 3]);
        world.wait(3);
    }
    assert_eq!((world.count("blocks_applied"), world.count("side_blocks")), (10, 0));
    assert_eq!(world[consumer].offences, [""; 0]);
    let offences = &world[0].offences;
    assert!(offences.iter().all(|it| it == "strike: an invalid block"), "{offences:?}");
    assert!((1..=7 * 32).contains(&offences.len()), "{}", offences.len());
}

#[test]
fn a_forgery_that_the_upstream_keeps_unchecked_on_a_side_branch_is_not_taken_back_from_it() {
    let (mut world, mut forge, blocks) = network(Config::default());
    let forger = world.accept(Strict::holding(&blocks).deaf());
    let mut winner = forge.rival("ben");
    let (ours, theirs) = (forge.block(&[]), winner.block(&[]));
    // The upstream has taken another block at our head's height, and word of that is on its way.
    world.send_block(0, &ours);
    world[0].learn(&theirs);
    world[0].learn(&ours);
    world.remotes[0].is_stalled = true;
    let forgery = forge.rival("mallory").block(&[]);
    world.send_block(forger, &forgery);
    world[0].push(&theirs);
    let mut sent = Vec::new();
    world.relay.poll_transmit(world.now, world.remotes[0].connection.unwrap(), &mut sent);
    world[0].receive(&sent);
    world.remotes[0].is_stalled = false;
    world.wait(20);
    assert!(world[0].pushed.contains(&Block::parse(&forgery).unwrap().id()));
    assert_eq!(world.head(), forge.head);

    (0..17).for_each(|_| world.produce(0, &winner.block(&[])));
    world.wait(2);
    assert_eq!(world.head(), winner.head);
}

#[test]
fn an_offered_block_that_is_far_behind_the_upstreams_head_does_not_stop_the_relay() {
    let (mut world, forge, blocks) = network(Config::default());
    let validator = world.accept(Strict::holding(&blocks).deaf());
    let mut forge = forge.rival("ben");
    let missed = Vec::from_iter((0..150).map(|_| forge.block(&[])));
    missed.iter().for_each(|block| _ = world[0].learn(block));
    world.remotes[0].is_stalled = true;
    world.send_block(validator, &missed[0]);
    world[0].produce(&forge.block(&[]));
    world.remotes[0].is_stalled = false;
    world.wait(5);
    assert_eq!((world.count("blocks_offered"), world.head()), (1, forge.head));
}

#[test]
fn the_fast_path_knows_the_signers_of_the_log_after_a_restart() {
    let (dir, mut forge) = (tempfile::tempdir().unwrap(), forge());
    let config = Config { dlt_fast_path: true, ..Config::default() };
    let open = || Box::new(bruit::dlt::RollingChain::open(&config, Some(dir.path())).unwrap());
    let blocks = [forge.block(&[])];
    drop(World::on(open(), config.clone(), vec![Strict::holding(&blocks)]));

    let mut world = World::on(open(), config.clone(), Vec::new());
    let validator = world.accept(Strict::holding(&blocks));
    world.send_block(validator, &forge.rival("mallory").block(&[]));
    world.produce(validator, &forge.block(&[]));
    assert_eq!(world.head(), forge.head);
}
