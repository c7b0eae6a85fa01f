zone: Europe/London
days: [Monday, Tuesday, Wednesday, Thursday, Friday]
from: 9
until: 18
