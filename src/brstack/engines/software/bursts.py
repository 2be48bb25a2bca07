class Bursts: pass
