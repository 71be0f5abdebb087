//! Several replicas of one controller: failover, sharding, and one limit across them.
