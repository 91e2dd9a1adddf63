# SMS Spam Collection (Almeida, Gómez Hidalgo and Yamakami 2011, CC BY 4.0).
#   branchwise run pipelines/recipes/sms_spam.yaml data_root=FOLDER
version: 1
name: sms_spam
data_root: data

sources:
  - files: {train: sms_spam/train.tsv, test: sms_spam/test.tsv}
    columns: [label, message]
    quotes: false
    state: message
    questions:
      spam: {type: noul, instructions: "Is this message spam?", label: label, positive: spam}
