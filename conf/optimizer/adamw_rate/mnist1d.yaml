# The rate that suits both AdamWs on data=mnist1d.
lr: 0.03
