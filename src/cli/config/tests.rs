use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::settings::Size;

fn read(text: &str) -> Result<Config, String> {
    let mut config = Config::default();
    let path = Path::new("/etc/bruit/bruit.toml");
    file::apply(path, text, &mut config.fields(), &mut Origins::default())
        .map_err(|usage| usage.0.replace("/etc/bruit/bruit.toml:", ""))?;
    Ok(config)
}

#[test]
fn no_two_settings_share_a_name_and_the_main_ones_exist() {
    let mut names = BTreeSet::from(["config", "file", "help"]);
    for field in Config::default().fields() {
        assert!(names.insert(field.name), "{} is declared twice", field.name);
    }
    for name in sources::MAIN_SETTINGS {
        assert!(names.contains(name), "{name} is no setting");
    }
}

#[test]
fn the_printed_file_gives_the_defaults_with_or_without_its_comment_marks() {
    let template = file::template();
    assert_eq!(read(&template), Ok(Config::default()));
    let uncommented = template.replace("\n# ", "\n");
    assert_eq!(read(&uncommented), Ok(Config::default()));
    let keys = uncommented.parse::<toml::Table>().unwrap().len();
    assert_eq!(keys, Config::default().fields().len());
}

#[test]
fn values_take_units_lists_and_paths_beside_the_file() {
    let config = read(
        "retention_bytes = '1.5 GiB'\nretention_time = '1m 30s'\nmax_streams = 1_000\n\
         seed = 'a.example:1'\nimport = ['a.>', 'b,c']\ncpus = [0, '2-3']\nadmin = 'OFF'\n\
         key_file = 'cluster.key'\ndata_dir = '/var/lib/bruit'\nannounce_share = 1",
    )
    .unwrap();
    let (node, gossip) = (&config.node.node, &config.node.gossip);
    assert_eq!(gossip.retention_bytes, Size::mib(1536));
    assert_eq!(gossip.retention_time, Duration::from_secs(90));
    assert_eq!((gossip.max_streams, gossip.announce_share), (1000, 1.0));
    assert_eq!(gossip.import, ["a.>", "b,c"]);
    assert_eq!(node.seed, ["a.example:1".into()]);
    assert_eq!(node.cpus, Some(node::CpuList(vec![0, 2, 3])));
    assert_eq!(node.key_file, Some("/etc/bruit/cluster.key".into()));
    assert_eq!(node.data_dir, Some("/var/lib/bruit".into()));
    assert_eq!(config.admin.admin, None);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_its_keys_were_typed() {
    let clean = read("lanes = 4\nretention_time = \"5s\"\nbroadcast = \"flood\"\n").unwrap();
    assert_eq!(clean.node.gossip.lanes, 4);
    let saved =
        "\u{feff}\r\n  Lanes = '4' \r\n\r\nretention-time=\"5S\" # short\r\nBROADCAST = 'Flood'";
    assert_eq!(read(saved), Ok(clean));
}

#[test]
fn each_fault_names_its_line_and_its_cure() {
    for (text, complaint) in [
        ("\r\n\r\nlistne = 1", "3: unknown key `listne`; did you mean `listen`?"),
        ("seeds = []", "1: unknown key `seeds`; did you mean `seed`?"),
        ("cluster_name = 'a'", "1: unknown key `cluster_name`; did you mean `cluster`?"),
        ("zebra = 1", "1: unknown key `zebra`; `bruit config` lists the keys"),
        ("\n[gossip]\nlanes = 2", "2: `gossip` is a table, but every key belongs at the top level"),
        ("key_file = 'a'\nkey-file = 'b'", "2: key_file is already set on line 1"),
        ("lanes = [1, 2]", "1: lanes: expected one value, found a list"),
        ("lanes = 300", "1: lanes: expected a whole number up to 255, found \"300\""),
        ("#\njoin_wait = 30s", "2: this value needs plain quotes: join_wait = \"30s\""),
        ("cluster = \u{201c}eu\u{201d}", "1: this value needs plain quotes: cluster = \"eu\""),
        ("lanes =\u{a0}2", "1: this line has a no-break space, as web pages do: type a plain one"),
        ("\nlanes = 1\nlanes = 2", "3: duplicate key"),
    ] {
        assert_eq!(read(text).unwrap_err(), complaint);
    }
}

#[test]
fn a_key_put_where_its_file_belongs_is_not_quoted_back() {
    let key = crate::gossip::ClusterKey::generate().reveal();
    for text in [key.clone(), format!("key_file = {key}"), format!("key_file = '{key}'")] {
        let complaint = read(&text).unwrap_err();
        assert!(complaint.starts_with("1: ") && !complaint.contains(&key[10..20]), "{complaint}");
    }
}

#[test]
fn deep_nesting_is_refused() {
    assert!(read(&format!("seed = {}", "[".repeat(100_000))).is_err());
    assert!(read(&format!("{}a = 1", "a.".repeat(100_000))).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_value_for_any_key_is_taken_or_refused_by_line(key: prop::sample::Index, value: String) {
        let name = key.get(&Config::default().fields()).name;
        for text in [format!("{name} = {value}"), format!("{name} = '{value}'")] {
            prop_assert!(read(&text).err().is_none_or(|complaint| complaint.starts_with("1: ")));
        }
    }
}
