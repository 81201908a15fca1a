from seqkit.ops.attention import KVCache as KVCache
