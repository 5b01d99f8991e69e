mode: auto
every: 10
project: null
entity: null
name: null
group: null
tags: []
