"""Everyday English words, by length, from which environments generate their tasks."""

_THREE = """
act add age air ant arm art ask bag bat bed bee big box boy bus buy cab can cap car cat cow cry cup cut day den dig dog
dot dry ear eat egg elk end eye fan far fig fin fit fix fly fog fox fun fur gap gas gem get gum ham hat hay hen hip hop
hot hug hut ice ink inn ivy jam jar jaw jet job joy key kid kit lab lap law leg lid lip log low man map mat mix mop mud
mug nap net new nod nut oak oar odd oil old owl pan paw pea pen pet pie pig pin pot ram rat red rib rod row rug run sad
saw sea sew sit six ski sky son spy sum sun tag tap tea ten tie tin tip toe top toy tub two use van vet wax way web wet
wig win yak yes zip zoo
"""
_FOUR = """
arch area baby back bake ball band bank barn bath bean bear bell belt bike bird blue boat bone book boot bowl cake calm
camp card cart cave chin city clay clip coal coat coin cold comb cook corn crab crow cube dark dawn deer desk dice dish
dock doll door dove drum duck dust east echo edge face farm fern film fire fish flag foam food foot fork frog game gate
gift girl glue goat gold golf hair hall hand harp hawk heat herb hill home hook horn idea iron isle jazz joke jump king
kite knee knot lake lamb lamp land leaf lime line lion loaf lock luck mail mask meal milk mint mist moon moss moth nail
neck nest news nose note oven page palm park path pear pine pipe plum poem pond pool quiz raft rain reed rice ring road
rock roof room root rope rose sail salt sand seal seed ship shoe shop silk snow soap sock sofa song soup star swan tail
team tent tide time toad town tree tune twig unit vase vine wall wave west wind wing wolf wood wool yard yarn year zone
"""
_FIVE = """
about actor adult agent alarm album amber angle ankle apple apron arrow attic award bacon badge baker beach beard bench
berry birch black blade blank blend block bloom board brain brave bread brick bride broom brown brush build cabin cable
camel canal candy canoe cargo cedar chain chair chalk charm chart cheek chess chest child cider clean cliff climb clock
cloth cloud clown coach coast coral couch count court craft crane cream crowd crown curve cycle daily dairy daisy dance
delta diary dough dream dress drift drink drive eagle early earth eight elbow empty entry equal event fable faith fancy
feast fence ferry field flame flash fleet float flock floor flour flute focus forge frame fresh frost fruit ghost giant
glass globe glove goose grain grape graph grass green group guard guest guide habit happy hatch heart heavy hedge hobby
honey horse hotel house human image index inlet ivory jelly jewel joint judge juice kayak knife knock label large laugh
layer learn lemon level light linen lodge lucky lunch magic mango maple march match medal melon metal model money month
motor mount mouse mouth movie music nerve night noble noise north novel nurse oasis ocean offer olive onion opera orbit
organ otter paint panda panel paper party pasta peace peach pearl pedal phone photo piano pilot pizza place plain plane
plant plate point porch pound power price pride print prize proud pupil puppy queen quick quiet quilt radio raven reach
ridge river robin robot rough round royal ruler salad sauce scale scarf scene score shade shape shark sheep shelf shell
shirt shore short skate skill sleep slice slope small smile smoke snack snail snake solar sound south space spark spice
spoon sport stage stair stamp steam steel stone storm story stove straw sugar sweet swing sword table taste teach thumb
tiger title toast tooth torch towel tower track trade trail train trout truck trunk tulip uncle under union urban value
video visit voice wagon watch water whale wheat wheel white woman world wrist write yacht yeast young youth zebra
"""

WORDS = {3: _THREE.split(), 4: _FOUR.split(), 5: _FIVE.split()}
ALL_WORDS = [word for words in WORDS.values() for word in words]
