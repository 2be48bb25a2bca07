from brstack.engines.software.x86_64.decoder import decode as decode
