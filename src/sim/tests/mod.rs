//! Promises of the protocols, each tested on virtual time.
